"""The collectives that do no arithmetic, with Horovod's signatures.

Only the blocking forms that return new tensors are differentiable.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import roundel
from horovod.torch._gradients import with_mean_gradient
from horovod.torch._handles import register
from roundel import ProcessSet, global_process_set
from roundel._adapter.runtime import eager, start_alltoall

__all__ = [
    "allgather",
    "allgather_async",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "join",
]


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Join every rank's `tensor` along axis 0, in rank order. Row counts may differ."""
    result = roundel.allgather(tensor, name=name or None, process_set=process_set)
    return with_mean_gradient(result, process_set)


@torch.no_grad()
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `allgather`."""
    return register(roundel.allgather_async(tensor, name=name or None, process_set=process_set))


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors as one operation."""
    results = roundel.grouped_allgather(tensors, name=name or None, process_set=process_set)
    return tuple(with_mean_gradient(result, process_set) for result in results)


@torch.no_grad()
def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `grouped_allgather`."""
    handle = roundel.grouped_allgather_async(tensors, name=name or None, process_set=process_set)
    return register(handle, tuple)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """A copy of the root's `tensor`. `root_rank` is a rank of the job, whatever the process set."""
    result = roundel.broadcast(tensor, root_rank, name=name or None, process_set=process_set)
    return with_mean_gradient(result, process_set)


@torch.no_grad()
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast`, in place and outside autograd."""
    return roundel.broadcast_(tensor, root_rank, name=name or None, process_set=process_set)


@torch.no_grad()
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast`."""
    handle = roundel.broadcast_async(tensor, root_rank, name=name or None, process_set=process_set)
    return register(handle)


@torch.no_grad()
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast_`."""
    handle = roundel.broadcast_async_(tensor, root_rank, name=name or None, process_set=process_set)
    return register(handle)


def _with_counts(outcome: tuple[Tensor, Any], splits: Any) -> tuple[Tensor, Tensor]:
    device = splits.device if isinstance(splits, Tensor) else "cpu"
    return outcome[0], torch.as_tensor(outcome[1], dtype=torch.int32, device=device)


@eager
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send the next splits[r] rows of `tensor` to each rank r, and join what arrives in rank order.

    Without `splits` the rows must divide evenly, and the tensor alone is returned. With them,
    so is the number of rows that came from each rank.
    """
    outcome = roundel.alltoall(tensor, splits, name=name or None, process_set=process_set)
    return outcome if splits is None else _with_counts(outcome, splits)


@eager
def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `alltoall`. Its result is a pair, with `splits` or without."""
    handle = start_alltoall(tensor, splits, name=name or None, process_set=process_set)
    return register(handle, lambda outcome: _with_counts(outcome, splits))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of `process_set` has made this call."""
    roundel.barrier(process_set=process_set)


def join(device: int = -1) -> int:
    """Add zeros to the other ranks' reductions until all have joined; return the last to join.

    Averages still divide by the number of all ranks. `device` is not needed, and is ignored.
    """
    return roundel.join()
