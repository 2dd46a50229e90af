"""The collectives that do no arithmetic, with Horovod's signatures.

Only the blocking forms that return new tensors are differentiable.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from horovod.torch import _gradients
from horovod.torch._handles import number
from roundel import _training
from roundel._collectives import objects, start
from roundel._collectives.handle import Handle
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs import gradients, moving
from roundel._collectives.verbs.forms import eager, run_many, run_one, start_many, start_one

T = TypeVar("T")


def _plain_allgather(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    return start.allgather(values, **options)._then(lambda outcome: outcome[0])


def _broadcasting(root_rank: int, name: str | None, process_set: ProcessSet) -> dict[str, Any]:
    return {"root": root_rank, "name": name or None, "process_set": process_set}


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Join every rank's `tensor` along axis 0, in rank order. Row counts may differ."""
    return run_one(_gradients.allgather, tensor, name=name or None, process_set=process_set)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `allgather`."""
    return number(start_one(_plain_allgather, tensor, name=name or None, process_set=process_set))


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors as one operation."""
    return tuple(
        run_many(_gradients.allgather, tensors, name=name or None, process_set=process_set)
    )


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `grouped_allgather`."""
    return number(
        start_many(_plain_allgather, tensors, name=name or None, process_set=process_set)._then(
            tuple
        )
    )


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """A copy of the root's `tensor`. `root_rank` is a rank of the job, whatever the process set."""
    options = _broadcasting(root_rank, name, process_set)
    return run_one(_gradients.broadcast, tensor, **options)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast`, in place and outside autograd."""
    options = _broadcasting(root_rank, name, process_set)
    return run_one(start.broadcast, tensor, in_place=True, **options)


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast`."""
    options = _broadcasting(root_rank, name, process_set)
    return number(start_one(start.broadcast, tensor, **options))


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast_`."""
    options = _broadcasting(root_rank, name, process_set)
    return number(start_one(start.broadcast, tensor, in_place=True, **options))


def _with_counts(outcome: tuple[Tensor, list[int]], splits: Any) -> tuple[Tensor, Tensor]:
    device = splits.device if isinstance(splits, Tensor) else "cpu"
    return outcome[0], torch.tensor(outcome[1], dtype=torch.int32, device=device)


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
    outcome = gradients.alltoall(
        tensor, splits, name=name or None, process_set=process_set, blocking=True
    ).wait()
    return outcome[0] if splits is None else _with_counts(outcome, splits)


@eager
def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `alltoall`. Its result is a pair, with `splits` or without."""
    handle = start.alltoall(tensor, splits, name=name or None, process_set=process_set)
    return number(handle._then(lambda outcome: _with_counts(outcome, splits)))


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """The root's `obj`, on every rank."""
    return objects.broadcast_object(obj, root_rank, name=name or None, process_set=process_set)


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """A copy of every rank's `obj`, in rank order."""
    return objects.allgather_object(obj, name=name or None)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of `process_set` has made this call."""
    moving.barrier(process_set=process_set)


def join(device: int = -1) -> int:
    """Stand in for the other ranks' reductions until all have joined; return the last to join.

    Averages still divide by the number of all ranks. `device` is not needed, and is ignored.
    """
    return _training.join()
