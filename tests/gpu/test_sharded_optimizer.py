"""The sharded optimizer on CUDA tensors."""

import pytest
import torch

import roundel
from roundel._bench import sharding, train
from tests.support import optimizer_shards as shards

pytestmark = pytest.mark.gpu


def deterministically(check):
    """The checks compare two runs exactly."""
    roundel.device()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        check("cuda")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("layout", ["one", "ipc2", "nccl2", "unequal"])
def test_features(fresh, layout):
    job = fresh(layout)
    for check in shards.CHECKS:
        if check is not shards.check_optimizers or layout == "ipc2":  # It takes the longest.
            job.run(deterministically, check)


def test_sharded_gradients_need_their_share_and_two_buckets(fresh):
    found = fresh("ipc4").run(sharding.measure_memory, train.MODELS["wide"], "cuda", False)[0]
    peak, kept = (found[key]['shard="gradients"'] / found["parameters"] for key in ("peak", "kept"))
    assert kept < 1.05 * (2 + 16 / 4)
    assert peak < 1.05 * (2 + 16 / 4) + 2 * 4 * 2048**2 / found["parameters"]
