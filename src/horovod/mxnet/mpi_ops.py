"""The collectives, on MXNet's arrays.

Each call waits for what MXNet has queued on its arrays, and returns when the result is there.
There is therefore no queue for `priority` to order: it is accepted, and changes nothing.
"""

import atexit
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
import torch

import roundel
from horovod.common import basics
from horovod.common._conventions import resolve_op
from horovod.mxnet import _arrays, _operator
from horovod.mxnet._arrays import NDArray
from roundel import Average, ProcessSet, RoundelError, global_process_set
from roundel._adapter.runtime import Op, start_allreduce, uncaught_error

__all__ = [
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "init",
    "reducescatter",
    "shutdown",
]


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job that launched this process; without a launcher, start a job of one.

    `comm`, a list of ranks or an mpi4py communicator, makes a job of those ranks alone.
    """
    basics.init(comm, process_sets)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # After Roundel's own, so that it runs before it.


def shutdown() -> None:
    """Finish what MXNet has queued, since its graphs may hold allreduces, and leave the job."""
    try:
        mx.nd.waitall()
    finally:
        basics.shutdown()


def _at_exit() -> None:
    if not uncaught_error():  # A rank that has failed waits for nobody.
        mx.nd.waitall()
    # Freeing a graph that has an allreduce calls into this module of MXNet's. If a library such as
    # dill keeps the script's globals alive, Python empties the modules that it knows of first.
    sys.modules.pop("mxnet.operator", None)


def _tensors(what: str, arrays: Sequence[NDArray], *, writing: bool = False) -> list[torch.Tensor]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"A grouped {what} takes a list of arrays, not {type(arrays).__name__}.")
    return [_arrays.tensor_of(what, array, writing=writing) for array in arrays]


def _allreduce(
    arrays: Sequence[NDArray],
    in_place: bool,
    op: Op,
    name: str | None,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> list[NDArray]:
    results = start_allreduce(
        _tensors("allreduce", arrays, writing=in_place),
        op=op,
        name=name,
        prescale=prescale,
        postscale=postscale,
        process_set=process_set,
        in_place=in_place,
        blocking=True,
    ).wait()
    return list(map(_arrays.write_back if in_place else _arrays.array_like, arrays, results))


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> Any:
    """Return the average of every rank's `tensor`, or the reduction that `op` asks for.

    Given a symbol, or an array while autograd records, a sum or an average is an operator of the
    graph. Its gradient is the same reduction of every rank's output gradient, so all ranks must
    bind the same graphs in the same order, and run the same forward and backward passes.
    """
    op = resolve_op(average, op)
    if isinstance(tensor, mx.sym.Symbol) or (
        mx.autograd.is_recording()
        and isinstance(tensor, mx.nd.NDArray)
        and np.issubdtype(tensor.dtype, np.floating)
        and _operator.is_differentiable(op)
    ):
        return _operator.allreduce(tensor, name, op, prescale_factor, postscale_factor, process_set)
    return _allreduce([tensor], False, op, name, prescale_factor, postscale_factor, process_set)[0]


def allreduce_(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> NDArray:
    """`allreduce` in place, outside autograd."""
    op = resolve_op(average, op)
    return _allreduce([tensor], True, op, name, prescale_factor, postscale_factor, process_set)[0]


def grouped_allreduce(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> list[NDArray]:
    """`allreduce` of each array, as one operation outside autograd."""
    op = resolve_op(average, op)
    return _allreduce(tensors, False, op, name, prescale_factor, postscale_factor, process_set)


def grouped_allreduce_(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> list[NDArray]:
    """`grouped_allreduce` in place."""
    op = resolve_op(average, op)
    return _allreduce(tensors, True, op, name, prescale_factor, postscale_factor, process_set)


def allgather(
    tensor: NDArray,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Join every rank's `tensor` along axis 0, in rank order. Row counts may differ."""
    return grouped_allgather([tensor], name, priority, process_set)[0]


def grouped_allgather(
    tensors: Sequence[NDArray],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray]:
    """`allgather` of each array, as one operation."""
    views = _tensors("allgather", tensors)
    results = roundel.grouped_allgather(views, name=name, process_set=process_set)
    return list(map(_arrays.array_like, tensors, results))


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Return a copy of the root's `tensor` on every rank."""
    view = _arrays.tensor_of("broadcast", tensor)
    result = roundel.broadcast(view, root_rank, name=name, process_set=process_set)
    return _arrays.array_like(tensor, result)


def broadcast_(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """`broadcast` in place."""
    view = _arrays.tensor_of("broadcast", tensor, writing=True)
    roundel.broadcast_(view, root_rank, name=name, process_set=process_set)
    return _arrays.write_back(tensor, view)


class _BadSplits(RoundelError, ValueError):
    """Horovod raises a RuntimeError for some of these in MXNet, and a ValueError for others."""


def alltoall(
    tensor: NDArray,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, or an equal share, and join those that arrive.

    With `splits`, the result is a pair, whose second part counts the rows from each rank.
    """
    view = _arrays.tensor_of("alltoall", tensor)
    counts = splits.asnumpy() if isinstance(splits, mx.nd.NDArray) else splits
    try:
        outcome = roundel.alltoall(view, counts, name=name, process_set=process_set)
    except ValueError as error:
        raise error if isinstance(error, RoundelError) else _BadSplits(*error.args) from None
    if splits is None:
        return _arrays.array_like(tensor, outcome)
    result, received = outcome
    return _arrays.array_like(tensor, result), _arrays.array_like(tensor, received.int())


def reducescatter(
    tensor: NDArray,
    op: Op = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """Reduce, and return this rank's share of axis 0. The lowest ranks get the spare rows."""
    return grouped_reducescatter(
        [tensor], op, name, priority, process_set, prescale_factor, postscale_factor
    )[0]


def grouped_reducescatter(
    tensors: Sequence[NDArray],
    op: Op = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    """`reducescatter` of each array, as one operation."""
    results = roundel.grouped_reducescatter(
        _tensors("reducescatter", tensors),
        op=op,
        name=name,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )
    return list(map(_arrays.array_like, tensors, results))


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Return the root's `obj` on every rank. It travels as a pickle."""
    return roundel.broadcast_object(obj, root_rank, name=name)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Return a copy of every rank's `obj`, in rank order."""
    return roundel.allgather_object(obj, name=name)
