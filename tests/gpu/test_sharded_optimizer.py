"""The sharded optimizer on CUDA tensors."""

import pytest
import torch

import roundel
from tests.support import optimizer_shards as shards

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("check", shards.CHECKS)
def test_features(anywhere, check):
    def work():
        roundel.device()
        torch.use_deterministic_algorithms(True, warn_only=True)  # Two runs are compared exactly.
        try:
            check("cuda")
        finally:
            torch.use_deterministic_algorithms(False)

    anywhere.run(work)
