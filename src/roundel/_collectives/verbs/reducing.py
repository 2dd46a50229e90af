"""The public verbs that reduce: allreduce and reducescatter, in all their forms."""

import functools
from collections.abc import Iterable
from typing import Any

from roundel._collectives.compression import Compression, Compressor
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Average, Op
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.shortcut import allreduce as _now
from roundel._collectives.verbs import gradients
from roundel._collectives.verbs.forms import Data, run_many, run_one, start_many, start_one

_NONE = Compression.none
_allreduce_ = functools.partial(gradients.allreduce, in_place=True)


def _reducing(*values: Any) -> dict[str, Any]:
    names = ("op", "name", "prescale", "postscale", "compression", "process_set")
    return dict(zip(names, values, strict=True))


def allreduce(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Return op(prescale_factor * tensor of each rank) * postscale_factor, as a new tensor.

    Every rank of `process_set` must call this with the same shape, dtype and arguments, and all
    get the same bits. Half types are summed in float32; an integer average is cut toward zero.

    Raises:
        MismatchError: On every rank, if they disagree. The job stays usable.
        PeerLostError: If a rank is lost first. In place, the tensor is then undefined.
    """
    if compression is _NONE:
        result: Any = _now(
            tensor, False, op, name, prescale_factor, postscale_factor, process_set, "active"
        )
        if result is not None:
            return result
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return run_one(gradients.allreduce, tensor, **options)


def allreduce_(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """`allreduce`, in place."""
    if compression is _NONE:
        result: Any = _now(
            tensor, True, op, name, prescale_factor, postscale_factor, process_set, "active"
        )
        if result is not None:
            return result
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return run_one(_allreduce_, tensor, **options)


def allreduce_async(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `allreduce`."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return start_one(gradients.allreduce, tensor, **options)


def allreduce_async_(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `allreduce`, in place."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return start_one(_allreduce_, tensor, **options)


def grouped_allreduce(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """`allreduce` of several tensors as one operation."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return run_many(gradients.allreduce, tensors, **options)


def grouped_allreduce_(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """`allreduce` of several tensors as one operation, in place."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return run_many(_allreduce_, tensors, **options)


def grouped_allreduce_async(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `allreduce` of several tensors as one operation."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return start_many(gradients.allreduce, tensors, **options)


def grouped_allreduce_async_(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `allreduce` of several tensors as one operation, in place."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return start_many(_allreduce_, tensors, **options)


def reducescatter(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Reduce as `allreduce` does, and return this rank's shard of axis 0.

    With d rows and N ranks, each gets d // N rows and the first d % N get one more.
    """
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return run_one(gradients.reducescatter, tensor, **options)


def reducescatter_async(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `reducescatter`."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return start_one(gradients.reducescatter, tensor, **options)


def grouped_reducescatter(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """`reducescatter` of several tensors as one operation."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return run_many(gradients.reducescatter, tensors, **options)


def grouped_reducescatter_async(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `reducescatter` of several tensors as one operation."""
    options = _reducing(op, name, prescale_factor, postscale_factor, compression, process_set)
    return start_many(gradients.reducescatter, tensors, **options)
