"""Device tensors by way of the CPU's transport: slow, but it needs neither NCCL nor CUDA IPC."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundel._kernels.reduction import Reduction
from roundel._transport.base import Counts, Transport


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


class Staged:
    def __init__(self, host: Transport, rank: int) -> None:
        self._host = host
        self._rank = rank

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        results = list(map(_blank, targets))
        self._host.allreduce([source.cpu() for source in sources], results, how)
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)

    def reducescatter(
        self, sources: list[Tensor], counts: Counts, targets: list[Tensor], how: Reduction
    ) -> None:
        results = list(map(_blank, targets))
        self._host.reducescatter([source.cpu() for source in sources], counts, results, how)
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)

    def allgather(self, sources: list[Tensor], counts: Counts, targets: list[Tensor]) -> None:
        results = list(map(_blank, targets))
        self._host.allgather([source.cpu() for source in sources], counts, results)
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        if self._rank == root:
            return self._host.broadcast([tensor.cpu() for tensor in tensors], root)
        self._host.broadcast(results := list(map(_blank, tensors)), root)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], target: Tensor) -> None:
        self._host.alltoall(source.cpu(), counts, result := _blank(target))
        target.copy_(result)

    def abort(self) -> None:
        """The waits are the host transport's, and are ended there."""
