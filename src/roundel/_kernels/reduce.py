"""Reduce equally long buffers into one, in order, with scaling and casts in the same pass."""

import functools
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel._kernels import native
from roundel._kernels.reduction import Reduction


def reduce_into(
    target: Tensor, sources: Sequence[Tensor], how: Reduction, weights: Sequence[float] = ()
) -> None:
    """Write the reduction of contiguous `sources` to `target`, which may be one of them.

    Floating sources may have `weights`, and a floating target may have another dtype.
    """
    if native.missing or not target.is_cpu:
        reduce_in_torch(target, sources, how, weights)
    else:
        native.core.reduce(
            native.reduction(how, sources[0].dtype, target.dtype),
            native.words([source.data_ptr() for source in sources]),
            array("d", weights).tobytes(),
            target.data_ptr(),
            target.numel(),
        )


_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}


def reduce_in_torch(
    target: Tensor, sources: Sequence[Tensor], how: Reduction, weights: Sequence[float] = ()
) -> None:
    """What the native kernel does, on any device."""
    if target.dtype == torch.bool:
        target.copy_(functools.reduce(_COMBINE[how.op], sources))
    elif target.is_complex() and how.op == "sum":
        real = [torch.view_as_real(source) for source in sources]
        reduce_in_torch(torch.view_as_real(target), real, how, weights)
    elif target.is_floating_point() or target.is_complex():
        wide = torch.promote_types(sources[0].dtype, target.dtype)
        wide = torch.promote_types(wide, torch.float32)
        factors = [how.prescale * weight for weight in weights or [1.0] * len(sources)]
        terms = (_times(x.to(wide), factor) for x, factor in zip(sources, factors, strict=True))
        total = functools.reduce(_COMBINE[how.op], terms)
        target.copy_(_times(total if how.divisor == 1 else total / how.divisor, how.postscale))
    else:
        target.copy_(_reduce_integers([_scale(x, how.prescale, x.dtype) for x in sources], how))


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _scale(x: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """x * factor, truncated toward zero and held inside the range of `dtype`."""
    if factor == 1:
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    product = x.double() * factor
    too_large = product >= float(limits.max)
    inside = product.clamp(min=float(limits.min)).masked_fill(too_large, 0).to(dtype).long()
    return inside.masked_fill(too_large, -1 if dtype == torch.uint64 else limits.max).to(dtype)


def _reduce_integers(sources: Sequence[Tensor], how: Reduction) -> Tensor:
    # PyTorch has little arithmetic for wide unsigned types, so all of it is done on int64 bits.
    dtype = sources[0].dtype
    unsigned = dtype == torch.uint64
    terms = [source.long() for source in sources]
    if how.divisor != 1:
        # Long division in 32-bit digits, since the sum may not fit in 64 bits.
        digit = 2**32 - 1
        high = torch.stack([x >> 32 & digit if unsigned else x >> 32 for x in terms]).sum(0)
        low = torch.stack([x & digit for x in terms]).sum(0) + (high % how.divisor << 32)
        total = (high // how.divisor << 32) + low // how.divisor
        if not unsigned:
            total += (total < 0) & (low % how.divisor != 0)
    else:
        flip = -(2**63) if unsigned and how.op in ("min", "max") else 0
        total = functools.reduce(_COMBINE[how.op], [x ^ flip for x in terms]) ^ flip
    wraps = unsigned or how.op == "product"
    return _scale(total.to(dtype) if wraps else total, how.postscale, dtype)
