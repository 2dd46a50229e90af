"""Softmax cross-entropy over one block of classes, in plain PyTorch.

`tiled` has a Triton version of each kernel, which keeps the logits in registers. Sums are formed
in the *wide* dtype: float32, or float64 for float64 operands.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from roundel._kernels.softmax.objective import cap_, cap_slope

_CPU_BLOCK_BYTES = 4 << 20  # Stays in cache between the product and the passes over it.
_GPU_BLOCK_BYTES = 512 << 20


class Block(NamedTuple):
    """The logits `features @ weight.T * gain + bias` of the classes from `first` on.

    `targets` has each row's class, or -1. `gain` and `bias` are wide, with a value for each class.
    """

    features: Tensor
    weight: Tensor
    gain: Tensor | None
    bias: Tensor | None
    targets: Tensor
    first: int
    scratch: Tensor | None = None  # Flat and wide. The logits go there, if it is given.
    softcap: float | None = None  # Only the kernels of this module apply it.


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """`left @ right`, rounded once to the dtype of `out`."""
    if out.dtype == left.dtype:
        return torch.mm(left, right, out=out)
    if out.is_cuda and out.dtype == torch.float32 and left.element_size() == 2:
        return torch.mm(left, right, out_dtype=out.dtype, out=out)
    return out.copy_(left @ right)


def logits(block: Block) -> Tensor:
    features, weight = block.features, block.weight
    if block.scratch is None:
        out = features.new_empty(len(features), len(weight), dtype=wide(features.dtype))
    else:
        out = block.scratch[: len(features) * len(weight)].view(len(features), len(weight))
    product(features, weight.T, out)
    if block.gain is not None:
        out *= block.gain
    if block.bias is not None:
        out += block.bias
    return cap_(out, block.softcap)


def put_at_targets(matrix: Tensor, wanted: Tensor, values: Tensor | float) -> None:
    """Set each row's `wanted` column, if it has one. A boolean index would wait for the device."""
    columns = wanted.clamp(0, matrix.shape[1] - 1)
    kept = matrix.gather(1, columns[:, None])[:, 0]
    matrix.scatter_(1, columns[:, None], torch.where(columns == wanted, values, kept)[:, None])


def block_classes(features: Tensor) -> int:
    """How many classes a block should have."""
    budget = _GPU_BLOCK_BYTES if features.is_cuda else _CPU_BLOCK_BYTES
    return max(budget // (max(features.shape) * wide(features.dtype).itemsize) // 128, 1) * 128


def summarize(block: Block, with_total: bool) -> Tensor:
    """Three numbers for each row, from each of some parts of the block: [parts, 3, rows].

    They are the largest logit (the *peak*) and the sum of exp(logit - peak) (the *mass*), both
    without the target's logit, and `with_total` the sum of all logits.
    """
    z = logits(block)
    total = z.sum(1) if with_total else z.new_zeros(len(z))
    put_at_targets(z, block.targets - block.first, -torch.inf)
    peak = z.amax(1).clamp_(min=torch.finfo(z.dtype).min)
    return torch.stack([peak, _exp(z, peak).sum(1), total])[None]


def _exp(z: Tensor, peak: Tensor) -> Tensor:
    return z.sub_(peak[:, None]).exp_()


def differentiate(block: Block, terms: Tensor) -> Tensor:
    """The gradient of `features @ weight.T`, in the operands' dtype.

    `terms` is [4, rows], as `Objective.of_rows` gives it.
    """
    peak, share, floor, exact = terms
    slope = cap_slope(z := logits(block), block.softcap)
    dlogits = _exp(z, peak)
    torch.addcmul(-floor[:, None], dlogits, share[:, None], out=dlogits)
    put_at_targets(dlogits, block.targets - block.first, exact)
    if slope is not None:
        dlogits *= slope
    if block.gain is not None:
        dlogits *= block.gain
    return dlogits.to(block.features.dtype)


def project(gradient: Tensor, weight: Tensor, norms: Tensor) -> None:
    """Remove from each row of `gradient` its part along that row of `weight`."""
    directions = weight / norms[:, None]
    gradient.addcmul_(directions, (gradient * directions).sum(1, keepdim=True), value=-1)
