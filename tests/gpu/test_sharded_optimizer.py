"""The sharded optimizer on CUDA tensors."""

import pytest
import torch
from torch import nn

import roundel
from roundel._bench import sharding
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


def test_sharded_gradients_need_their_share_and_two_buckets(fresh):
    def build():
        """Each layer's float32 gradient fills a bucket."""
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8)))
        return sharding.Task(model, [], torch.randn(3, 4096), nn.functional.mse_loss)

    found = fresh("ipc4", slot_bytes=2**18).run(sharding.measure_memory, build, "cuda", False)[0]
    peak, kept = (found[key]['shard="gradients"'] / found["parameters"] for key in ("peak", "kept"))
    share, bucket = 2 + 16 / 4, 4 / 8
    assert kept < 1.05 * share and peak < 1.05 * share + 2 * bucket, (kept, peak)
