"""Allreduce and reducescatter with Horovod's signatures.

Only the blocking forms that return new tensors are differentiable.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from horovod.common._arguments import resolve_op
from horovod.common.basics import Average
from horovod.torch import _gradients
from horovod.torch._handles import number
from roundel._collectives import sparse, start
from roundel._collectives.compression import Compression, Compressor
from roundel._collectives.ops import Op
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.shortcut import allreduce as _now
from roundel._collectives.verbs.forms import eager, run_many, run_one, start_many, start_one

_NONE = Compression.none


def _options(
    op: Op, name: str | None, prescale: float, postscale: float, process_set: ProcessSet
) -> dict[str, Any]:
    scales = {"prescale": prescale, "postscale": postscale}
    return {"op": op, "name": name or None, "process_set": process_set, **scales}


def _reducing(average: bool | None, op: Op | None, *others: Any) -> dict[str, Any]:
    return _options(resolve_op(average, op), *others) | {"under_join": "all"}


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
    op = resolve_op(average, op)
    if compression is _NONE:
        result = _now(
            tensor, False, op, name or None, prescale_factor, postscale_factor, process_set, "all"
        )
        if result is not None:
            return result
    options = _reducing(None, op, name, prescale_factor, postscale_factor, process_set)
    return run_one(_gradients.allreduce, tensor, compression=compression, **options)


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
    op = resolve_op(average, op)
    result = _now(
        tensor, True, op, name or None, prescale_factor, postscale_factor, process_set, "all"
    )
    if result is not None:
        return result
    options = _reducing(None, op, name, prescale_factor, postscale_factor, process_set)
    return run_one(start.allreduce, tensor, in_place=True, **options)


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
    options = _reducing(average, op, name, prescale_factor, postscale_factor, process_set)
    return number(start_one(start.allreduce, tensor, **options))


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
    options = _reducing(average, op, name, prescale_factor, postscale_factor, process_set)
    return number(start_one(start.allreduce, tensor, in_place=True, **options))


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
    options = _reducing(average, op, name, prescale_factor, postscale_factor, process_set)
    return run_many(_gradients.allreduce, tensors, compression=compression, **options)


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
    options = _reducing(average, op, name, prescale_factor, postscale_factor, process_set)
    return tuple(run_many(start.allreduce, tensors, in_place=True, **options))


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
    options = _reducing(average, op, name, prescale_factor, postscale_factor, process_set)
    return number(start_many(start.allreduce, tensors, **options)._then(tuple))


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
    options = _reducing(average, op, name, prescale_factor, postscale_factor, process_set)
    return number(start_many(start.allreduce, tensors, in_place=True, **options)._then(tuple))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start the Sum or Average of a sparse tensor. Call what is returned to get the result."""
    options = _reducing(None, op, name, 1.0, 1.0, process_set)
    return eager(start_one(sparse.allreduce, tensor, **options).wait)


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
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return run_one(_gradients.reducescatter, tensor, compression=compression, **options)


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `reducescatter`."""
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return number(start_one(_gradients.plain_reducescatter, tensor, **options))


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
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return run_many(_gradients.reducescatter, tensors, compression=compression, **options)


def grouped_reducescatter_async(
    tensors: Iterable[Tensor],
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `grouped_reducescatter`."""
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return number(start_many(_gradients.plain_reducescatter, tensors, **options)._then(tuple))
