"""The loader's batches on a GPU."""

import pytest

import roundel
from tests.support.loading import check_moving

pytestmark = pytest.mark.gpu


def test_pinned_batches_move_to_the_ranks_gpu(fresh_ranks):
    def work():
        x = check_moving(roundel.device())
        return x.is_cuda, x.tolist()

    assert fresh_ranks(1).run(work) == [(True, [3, 4, 5])]
