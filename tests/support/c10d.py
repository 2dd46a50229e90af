import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn

import roundel
from roundel._bench.timing import pytorch_store


def value(rank, *shape):
    """Small whole numbers that differ by rank and by position."""
    return torch.arange(torch.Size(shape).numel()).view(shape) * (rank + 1.0) + rank


@contextlib.contextmanager
def default_group(backend):
    """torch.distributed among the ranks of the running job."""
    store = pytorch_store()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, store=store, rank=roundel.rank(), world_size=roundel.size())
    try:
        yield
    finally:
        dist.destroy_process_group()
        del os.environ["GLOO_SOCKET_IFNAME"]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5))
