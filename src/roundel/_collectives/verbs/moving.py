"""The public verbs that move data without arithmetic, in all their forms, and the barrier."""

from collections.abc import Iterable
from typing import Any

import torch

from roundel._collectives import staging, start
from roundel._collectives.handle import Handle
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs import gradients
from roundel._collectives.verbs.forms import Data, Verb, eager

_allgather = Verb(gradients.allgather)
_broadcast = Verb(gradients.broadcast, ["root"])
_broadcast_ = Verb(gradients.broadcast, ["root"], in_place=True)


def allgather(
    tensor: Data, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Data:
    """Join every rank's `tensor` along axis 0, in rank order. A scalar counts as one row.

    Row counts may differ between ranks, and may be zero; dtype and the other axes may not.
    """
    return _allgather.run(tensor, process_set, name)


def allgather_async(
    tensor: Data, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Data]:
    """Start `allgather`."""
    return _allgather.start(tensor, process_set, name)


def grouped_allgather(
    tensors: Iterable[Data],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """`allgather` of several tensors as one operation."""
    return _allgather.run_many(tensors, process_set, name)


def grouped_allgather_async(
    tensors: Iterable[Data],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `allgather` of several tensors as one operation."""
    return _allgather.start_many(tensors, process_set, name)


def broadcast(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Return a copy of the root's `tensor`. Every rank passes one of the same shape and dtype.

    `root_rank` is a rank of the job, whatever the process set.
    """
    return _broadcast.run(tensor, process_set, name, (root_rank,))


def broadcast_(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """`broadcast`, in place."""
    return _broadcast_.run(tensor, process_set, name, (root_rank,))


def broadcast_async(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `broadcast`."""
    return _broadcast.start(tensor, process_set, name, (root_rank,))


def broadcast_async_(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `broadcast`, in place."""
    return _broadcast_.start(tensor, process_set, name, (root_rank,))


def grouped_broadcast(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """`broadcast` of several tensors as one operation."""
    return _broadcast.run_many(tensors, process_set, name, (root_rank,))


def grouped_broadcast_(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """`broadcast` of several tensors as one operation, in place."""
    return _broadcast_.run_many(tensors, process_set, name, (root_rank,))


def grouped_broadcast_async(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `broadcast` of several tensors as one operation."""
    return _broadcast.start_many(tensors, process_set, name, (root_rank,))


def grouped_broadcast_async_(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `broadcast` of several tensors as one operation, in place."""
    return _broadcast_.start_many(tensors, process_set, name, (root_rank,))


def _alltoall(tensor: Any, splits: Any, **options: Any) -> Handle[Any]:
    def finish(outcome: tuple[Any, list[int]]) -> Any:
        result, received = outcome
        if splits is None:
            return result
        return result, staging.like(tensor, torch.tensor(received, device="cpu"))

    return gradients.alltoall(tensor, splits, **options)._then(finish)


@eager
def alltoall(
    tensor: Data,
    splits: Iterable[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send the next splits[r] rows of `tensor` to each rank r, and join what arrives in rank order.

    Without `splits` the rows must divide evenly, and the tensor alone is returned. With them,
    so is a CPU tensor of the number of rows that came from each rank.
    """
    return _alltoall(tensor, splits, name=name, process_set=process_set, blocking=True).wait()


@eager
def alltoall_async(
    tensor: Data,
    splits: Iterable[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Any]:
    """Start `alltoall`."""
    return _alltoall(tensor, splits, name=name, process_set=process_set)


@eager
def barrier(*, name: str | None = None, process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of `process_set` has made this call, or is in `join`."""
    start.barrier(name=name, process_set=process_set, blocking=True).wait()
