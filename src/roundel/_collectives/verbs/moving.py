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
    """Join every rank's `tensor` along axis 0, in rank order.

    Every rank of `process_set` must call this, and all get the same new tensor.

    Args:
        tensor: A tensor or NumPy array. Row counts may differ between ranks, and may be zero. A
            scalar counts as one row.
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Raises:
        MismatchError: On every rank, if their dtypes or other axes differ.
        PeerLostError: If a rank is lost first.

    Example:
        ```python
        all_predictions = roundel.allgather(predictions)
        ```
    """
    return _allgather.run(tensor, process_set, name)


def allgather_async(
    tensor: Data, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Data]:
    """Start `allgather`, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allgather`.
    Leave the tensor alone until `wait()` has returned the result or raised the error.
    """
    return _allgather.start(tensor, process_set, name)


def grouped_allgather(
    tensors: Iterable[Data],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """Run `allgather` on a list of tensors, as one operation.

    Every rank of `process_set` must call it. The arguments and errors are those of `allgather`.
    """
    return _allgather.run_many(tensors, process_set, name)


def grouped_allgather_async(
    tensors: Iterable[Data],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `allgather` on a list of tensors, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allgather`.
    Leave the tensors alone until `wait()` has returned the result or raised the error.
    """
    return _allgather.start_many(tensors, process_set, name)


def broadcast(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Return a copy of one rank's `tensor`.

    Every rank of `process_set` must call this with a tensor of the same shape and dtype.

    Args:
        tensor: A tensor or NumPy array. Only the root's values are read.
        root_rank: The rank that sends. It is a rank of the job, whatever the process set.
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Raises:
        MismatchError: On every rank, if their shapes, dtypes or roots differ.
        PeerLostError: If a rank is lost first.
    """
    return _broadcast.run(tensor, process_set, name, (root_rank,))


def broadcast_(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Run `broadcast` in place, and return `tensor`.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`. A
    `PeerLostError` leaves the values undefined.
    """
    return _broadcast_.run(tensor, process_set, name, (root_rank,))


def broadcast_async(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `broadcast`, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`.
    Leave the tensor alone until `wait()` has returned the result or raised the error.
    """
    return _broadcast.start(tensor, process_set, name, (root_rank,))


def broadcast_async_(
    tensor: Data,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `broadcast` in place, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`.
    Leave the tensor alone until `wait()` has returned the result or raised the error. A
    `PeerLostError` leaves the values undefined.
    """
    return _broadcast_.start(tensor, process_set, name, (root_rank,))


def grouped_broadcast(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """Run `broadcast` on a list of tensors, as one operation.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`.
    """
    return _broadcast.run_many(tensors, process_set, name, (root_rank,))


def grouped_broadcast_(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """Run `broadcast` in place on a list of tensors, as one operation.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`. A
    `PeerLostError` leaves the values undefined.
    """
    return _broadcast_.run_many(tensors, process_set, name, (root_rank,))


def grouped_broadcast_async(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `broadcast` on a list of tensors, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`.
    Leave the tensors alone until `wait()` has returned the result or raised the error.
    """
    return _broadcast.start_many(tensors, process_set, name, (root_rank,))


def grouped_broadcast_async_(
    tensors: Iterable[Data],
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `broadcast` in place on a list of tensors, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `broadcast`.
    Leave the tensors alone until `wait()` has returned the result or raised the error. A
    `PeerLostError` leaves the values undefined.
    """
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
    """Send some rows of `tensor` to each rank, and join the rows that arrive, in rank order.

    Every rank of `process_set` must call this.

    Args:
        tensor: A tensor or NumPy array. Its rows go to the ranks in rank order.
        splits: How many rows go to each rank. Without it, the rows must divide evenly.
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Returns:
        The rows that arrived. With `splits`, a pair of those and a CPU tensor that counts the rows
        from each rank.

    Raises:
        MismatchError: On every rank, if their dtypes or other axes differ.
        PeerLostError: If a rank is lost first.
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
    """Start `alltoall`, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `alltoall`.
    Leave the tensor alone until `wait()` has returned the result or raised the error.
    """
    return _alltoall(tensor, splits, name=name, process_set=process_set)


@eager
def barrier(*, name: str | None = None, process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of `process_set` has made this call, or is in `join`.

    Args:
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Raises:
        DeadlockError: If the other ranks wait in some other collective.
        PeerLostError: If a rank is lost first.
    """
    start.barrier(name=name, process_set=process_set, blocking=True).wait()
