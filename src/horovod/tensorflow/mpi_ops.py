"""Horovod's collectives for TensorFlow, eager, inside `tf.function` or in a session's graph.

Named calls pair up by name, in any order. Unnamed ones pair up in program order, as in eager code.
A session has no such order, so there they are named after their first tensor.
The device arguments are accepted and have no effect.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

import roundel
from horovod._keras.gradients import label
from horovod.common._conventions import compressed, resolve_op
from horovod.common.basics import Average
from horovod.tensorflow import _collectives
from horovod.tensorflow._bridge import TensorFlowBridge
from horovod.tensorflow._graph import for_session, no_autograph
from horovod.tensorflow.compression import Compression
from roundel import ProcessSet, global_process_set, is_initialized, local_rank, local_size, rank
from roundel._adapter.runtime import Op, job_token, process_sets

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]

_bridge = TensorFlowBridge()
# Horovod's own tests look here.
_basics = SimpleNamespace(
    _get_process_set_ids_and_ranks=lambda: {n: s.ranks for n, s in process_sets().items()}
)


def _full_name(name: str | None, ignore_name_scope: bool, tensors: list[Any]) -> str | None:
    if name is None and tensors and for_session():
        return getattr(tensors[0], "name", None)
    if not isinstance(name, str) or ignore_name_scope or tf.executing_eagerly():
        return name
    return f"{scope}/{name}" if (scope := tf.get_current_name_scope()) else name


def _group(tensors: Iterable[Any]) -> list[Any]:
    if tf.is_tensor(tensors):
        raise TypeError("A grouped call takes a list of tensors, not one tensor.")
    return list(tensors)


def _dense(tensors: Iterable[Any]) -> list[Any]:
    return [tf.convert_to_tensor(tensor) for tensor in _group(tensors)]


@no_autograph
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The mean of `tensor` over the ranks, or what `op` makes of them.

    Shapes and dtypes must agree. `IndexedSlices` stay sparse, and can be summed or averaged.
    """
    return grouped_allreduce(
        [tensor],
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        ignore_name_scope=ignore_name_scope,
        name=name,
    )[0]


@no_autograph
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of several tensors in one operation."""
    tensors = _group(tensors)
    name = _full_name(name, ignore_name_scope, tensors)
    options = {"op": resolve_op(average, op), "name": name, "process_set": process_set}
    factors = {"prescale": prescale_factor, "postscale": postscale_factor}
    dense = _dense(x for x in tensors if not _bridge.is_sparse(x))
    if len(dense) < len(tensors) and (prescale_factor != 1 or postscale_factor != 1):
        raise NotImplementedError("allreduce: IndexedSlices take no scale factors.")
    results = iter(compressed(_bridge.allreduce, dense, compression, **options, **factors))
    return [
        _bridge.sparse_allreduce(x, **options) if _bridge.is_sparse(x) else next(results)
        for x in tensors
    ]


@no_autograph
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Every rank's `tensor`, joined along axis 0 in rank order. Only that axis may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@no_autograph
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of several tensors in one operation."""
    tensors = _group(tensors)
    name = _full_name(name, ignore_name_scope, tensors)
    return _collectives.allgather(_dense(tensors), name, process_set=process_set)


@no_autograph
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's `tensor`. `root_rank` is a rank of the job, whatever the process set."""
    name = _full_name(name, ignore_name_scope, [tensor])
    return _collectives.broadcast(_dense([tensor]), root_rank, name, process_set=process_set)[0]


@no_autograph
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Assign the root's values to a list of TensorFlow or Keras variables, and return the list.

    In a session's graph it returns the assignments instead, which must be run.
    """
    variables = _group(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise ValueError(f"broadcast_ takes variables, not {type(variable).__name__}.")
    values = _collectives.broadcast(
        _dense(variables),
        root_rank,
        _full_name(name, False, []),
        process_set=process_set,
        labels=tuple(label(i, None) for i in range(len(variables))),
    )
    assigned = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    return assigned if for_session() else variables


@no_autograph
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to rank r, or equal shares, and join what arrives in rank order.

    With `splits`, the number of rows that came from each rank is returned too.
    """
    name = _full_name(name, ignore_name_scope, [tensor])
    tensor = tf.convert_to_tensor(tensor)
    result, received = _collectives.alltoall(tensor, splits, name, process_set=process_set)
    return result if splits is None else (result, received)


@no_autograph
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: Op = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's rows of what `allreduce` would give. The lowest ranks get the spare rows."""
    return compressed(
        _collectives.reducescatter,
        _dense([tensor]),
        compression,
        op=op,
        name=_full_name(name, ignore_name_scope, [tensor]),
        process_set=process_set,
        prescale=prescale_factor,
        postscale=postscale_factor,
    )[0]


@no_autograph
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of several tensors in one operation."""
    tensors = _group(tensors)
    return compressed(
        _collectives.reducescatter,
        _dense(tensors),
        compression,
        op=op,
        name=_full_name(None, True, tensors),
        process_set=process_set,
        prescale=prescale_factor,
        postscale=postscale_factor,
    )


@no_autograph
def join() -> Any:
    """Add zeros to the others' reductions until all have joined. Returns the last to join."""
    return _collectives.read_when_run(roundel.join)


@no_autograph
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The size of a process set, read when the graph runs."""

    def read() -> int:
        job_token("size_op")
        if process_set_id not in process_sets():
            raise ValueError(f"size_op: there is no process set {process_set_id!r:.80}.")
        return process_sets()[process_set_id].size()

    return _collectives.read_when_run(read, name)


@no_autograph
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is in the set and 0 if not; -1 before `init`; -2 if there is no such set."""

    def read() -> int:
        if process_set_id in process_sets():
            return process_sets()[process_set_id].included()
        return -2 if is_initialized() else -1

    return _collectives.read_when_run(read, name)


@no_autograph
def rank_op(name: str | None = None) -> Any:
    """`rank()`, read when the graph runs."""
    return _collectives.read_when_run(rank, name)


@no_autograph
def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()`, read when the graph runs."""
    return _collectives.read_when_run(local_rank, name)


@no_autograph
def local_size_op(name: str | None = None) -> Any:
    """`local_size()`, read when the graph runs."""
    return _collectives.read_when_run(local_size, name)
