"""Allreduce and reducescatter with Horovod's signatures.

Only the blocking forms that return new tensors are differentiable.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from horovod.common._conventions import resolve_op
from horovod.common.basics import Average
from horovod.torch import _gradients
from horovod.torch._handles import register
from roundel import Compression, ProcessSet, _adapter, global_process_set
from roundel._adapter import (
    Compressor,
    Op,
    run_many,
    run_one,
    start_allreduce,
    start_many,
    start_one,
)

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


def _options(
    op: Op, name: str | None, prescale: float, postscale: float, process_set: ProcessSet
) -> dict[str, Any]:
    scales = {"prescale": prescale, "postscale": postscale}
    return {"op": op, "name": name or None, "process_set": process_set, **scales}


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
    if compression is Compression.none and not getattr(tensor, "requires_grad", False):
        return _adapter.allreduce(
            tensor, False, op, name or None, prescale_factor, postscale_factor, process_set
        )
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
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
    return _adapter.allreduce(
        tensor, True, op, name or None, prescale_factor, postscale_factor, process_set
    )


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
    op = resolve_op(average, op)
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return register(start_one(start_allreduce, tensor, **options))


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
    op = resolve_op(average, op)
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return register(start_one(start_allreduce, tensor, in_place=True, **options))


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
    op = resolve_op(average, op)
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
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
    op = resolve_op(average, op)
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return tuple(run_many(start_allreduce, tensors, in_place=True, **options))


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
    op = resolve_op(average, op)
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return register(start_many(start_allreduce, tensors, **options), tuple)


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
    op = resolve_op(average, op)
    options = _options(op, name, prescale_factor, postscale_factor, process_set)
    return register(start_many(start_allreduce, tensors, in_place=True, **options), tuple)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start the Sum or Average of a sparse tensor. Call what is returned to get the result."""
    options = _options(op, name, 1.0, 1.0, process_set)
    return _adapter.eager(start_one(_adapter.start_sparse_allreduce, tensor, **options).wait)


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
    return register(start_one(_gradients.plain_reducescatter, tensor, **options))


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
    return register(start_many(_gradients.plain_reducescatter, tensors, **options), tuple)
