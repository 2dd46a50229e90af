"""The fast path of a blocking allreduce: one contiguous CPU tensor, straight to the native core."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from roundel._collectives import start
from roundel._collectives.ops import Op
from roundel._collectives.process_set import ProcessSet
from roundel._engine.engine import Shortcut
from roundel._engine.request import digest_of, key_of
from roundel._kernels import native
from roundel._kernels.reduction import Reduction

_MOST_KEPT = 1024
_known: dict[Any, Shortcut | None] = {}


def allreduce(
    tensor: Any,
    in_place: bool,
    op: Op,
    name: str | None,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    under_join: str,
) -> Tensor | None:
    """Reduce `tensor` now; or return None, having done nothing, if the general path must.

    Every attribute read here costs a few percent of a small allreduce.
    """
    if is_dynamo_compiling() or type(tensor) is not Tensor:
        return None
    engine = process_set._engine
    if engine is None or engine.segment is None or tensor.requires_grad or not tensor.is_cpu:
        return None
    try:
        if not tensor.is_contiguous() or tensor.is_neg():
            return None
        call = (tensor.shape, tensor.dtype, op, name, prescale, postscale, engine.size, under_join)
        shortcut = _known[call]
    except KeyError:
        if not isinstance(prescale, int | float) or not isinstance(postscale, int | float):
            return None  # A tensor may hold another value next time.
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        shortcut = _known[call] = _prepare(tensor, *call[2:])
    except (RuntimeError, TypeError):  # The general path has words for whatever this is.
        return None
    if shortcut is None or not (source := tensor.data_ptr()):
        return None
    target = tensor if in_place else torch.empty_like(tensor)
    address = source if in_place else target.data_ptr()
    return target if engine.allreduce_now(shortcut, tensor, target, source, address) else None


def _prepare(
    tensor: Tensor,
    op: Op,
    name: str | None,
    prescale: float,
    postscale: float,
    size: int,
    under_join: str,
) -> Shortcut | None:
    if tensor.dtype not in native.DTYPES or tensor.is_complex():
        return None
    spec = start.reduction_spec(
        "allreduce", [tensor], op, prescale, postscale, under_join=under_join
    )
    if spec.op == "adasum":
        return None
    how = Reduction.of(spec.op, size, spec.prescale, spec.postscale)
    key = 0 if name is None else key_of("allreduce", name)
    reduction = native.reduction(how, tensor.dtype, tensor.dtype)
    return Shortcut(spec, name, key, digest_of(spec), reduction, tensor.numel())
