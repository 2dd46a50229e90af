"""Allreduce and reducescatter with Horovod's signatures.

Only the blocking forms that return new tensors are differentiable.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from horovod.common._conventions import resolve_op
from horovod.common.basics import Average
from horovod.torch import _gradients
from horovod.torch._handles import register
from roundel import Compression, ProcessSet, global_process_set
from roundel._adapter import runtime
from roundel._adapter.runtime import Compressor, Op, Verb, start_allreduce

__all__ = [
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
]

_OPTIONS = ("op", "prescale", "postscale")
_allreduce = Verb(_gradients.allreduce, (*_OPTIONS, "compression"))
_plain_allreduce = Verb(start_allreduce, _OPTIONS)
_allreduce_ = Verb(start_allreduce, _OPTIONS, in_place=True)
_sparse_allreduce = Verb(runtime.start_sparse_allreduce, ["op"])
_reducescatter = Verb(_gradients.reducescatter, (*_OPTIONS, "compression"))
_plain_reducescatter = Verb(_gradients.plain_reducescatter, _OPTIONS)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The average, or `op`, of every rank's `tensor`, as a new tensor. It is differentiable."""
    options = resolve_op(average, op), prescale_factor, postscale_factor, compression
    return _allreduce.run(tensor, process_set, name or None, options)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`allreduce`, in place and outside autograd."""
    options = resolve_op(average, op), prescale_factor, postscale_factor
    return _allreduce_.run(tensor, process_set, name or None, options)


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce`."""
    options = resolve_op(average, op), prescale_factor, postscale_factor
    return register(_plain_allreduce.start(tensor, process_set, name or None, options))


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce_`."""
    options = resolve_op(average, op), prescale_factor, postscale_factor
    return register(_allreduce_.start(tensor, process_set, name or None, options))


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of several tensors as one operation."""
    options = resolve_op(average, op), prescale_factor, postscale_factor, compression
    return _allreduce.run_many(tensors, process_set, name or None, options)


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """`allreduce_` of several tensors as one operation."""
    options = resolve_op(average, op), prescale_factor, postscale_factor
    return tuple(_allreduce_.run_many(tensors, process_set, name or None, options))


def grouped_allreduce_async(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce`."""
    options = resolve_op(average, op), prescale_factor, postscale_factor
    return register(_plain_allreduce.start_many(tensors, process_set, name or None, options), tuple)


def grouped_allreduce_async_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce_`."""
    options = resolve_op(average, op), prescale_factor, postscale_factor
    return register(_allreduce_.start_many(tensors, process_set, name or None, options), tuple)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start the Sum or Average of a sparse tensor. Call what is returned to get the result."""
    return runtime.eager(_sparse_allreduce.start(tensor, process_set, name or None, (op,)).wait)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's shard of the reduction: of d rows, d // N, and one more on the first d % N."""
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.run(tensor, process_set, name or None, options)


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `reducescatter`."""
    options = op, prescale_factor, postscale_factor
    return register(_plain_reducescatter.start(tensor, process_set, name or None, options))


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors as one operation."""
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.run_many(tensors, process_set, name or None, options)


def grouped_reducescatter_async(
    tensors: Iterable[Tensor],
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `grouped_reducescatter`."""
    options = op, prescale_factor, postscale_factor
    handle = _plain_reducescatter.start_many(tensors, process_set, name or None, options)
    return register(handle, tuple)
