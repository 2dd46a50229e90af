"""DiLoCo with the model on a GPU. The checks are those of the CPU's tests."""

import pytest
import torch

from tests.support import diloco

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("layout", "replicas"),
    [("ipc2", [[0], [1]]), ("unequal", [[0, 2], [1]])],
    ids=["host", "hosts"],
)
def test_diloco(fresh, tmp_path, layout, replicas):
    job = fresh(layout)
    diloco.check_against_one_process(job, replicas, "cuda", **diloco.OPTIONS)
    for fused in (False, True):
        diloco.check_overflow_on_one_replica(job, replicas, fused, False, "cuda")
    diloco.check_resuming(job, tmp_path, "int4", "cuda", torch.bfloat16)
