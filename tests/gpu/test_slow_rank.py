"""The warning about a slow rank goes by the GPU's times, which the host does not see."""

import time

import pytest
import torch

import roundel
from tests.support.c10d import default_group
from tests.support.slow_rank import network, train, train_wrapped

pytestmark = pytest.mark.gpu


def gpu_pause(phase):
    """Rank 1's GPU spins for about 10 ms in backward, and its host goes on at once."""
    if phase == "before":
        time.sleep(0.003)
    if phase == "backward" and roundel.rank() == 1:
        torch.cuda._sleep(20_000_000)


def under_ddp():
    """DDP never waits for the GPU, so with so few kernels the host would get many steps ahead."""

    def pause(phase):
        torch.cuda.synchronize() if phase == "after" else gpu_pause(phase)

    with default_group("roundel"):
        model = torch.nn.parallel.DistributedDataParallel(network(gpu_pause, roundel.device()))
        return train(model, torch.optim.SGD(model.parameters(), 0.01), 200, pause)


def test_a_slow_gpu_is_named(fresh):
    (warning,), other = fresh("ipc2").run(lambda: train_wrapped(200, gpu_pause, roundel.device()))
    assert "rank 1 on" in warning and "ms in backward" in warning and not other


def test_a_slow_gpu_is_named_under_ddp(fresh):
    (warning,), other = fresh("ipc2").run(under_ddp)
    assert "rank 1 on" in warning and not other
