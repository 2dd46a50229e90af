"""Softmax cross-entropy over a block of rows whose logits are in memory, in plain PyTorch.

`rows_triton` has a Triton version of `cross_entropy_` and `scale_`. A *summary* is [4, rows], and
has these numbers for each row of one shard: the largest logit (the *peak*), the sum of
exp(logit - peak) without the target's, the sum of the logits, and the target's logit or else 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._kernels.softmax.objective import Objective, cap_, cap_slope
from roundel._kernels.softmax.plain import put_at_targets, wide


class Rows(NamedTuple):
    """Some rows' `logits` for one shard of `classes` classes. The bias is not yet in them."""

    logits: Tensor  # The first rows of what `new_logits` gave.
    bias: Tensor | None  # In the wide dtype.
    targets: Tensor  # Each row's column, or -1 if another shard has its class.
    classes: int
    objective: Objective


Gather = Callable[[Tensor], Tensor]  # From this shard's summary to all shards': [shards, 4, rows].


def new_logits(like: Tensor, rows: int, classes: int) -> Tensor:
    """Its rows are padded, since products and loads are slower on rows that are not aligned."""
    return like.new_empty(rows, -(-classes // 64) * 64)[:, :classes]


def cross_entropy_(block: Rows, gather: Gather | None, magnify: float | None) -> Tensor:
    """Return all shards' summaries. `gather` is None if there is only one shard.

    With `magnify`, replace each logit by that multiple of the gradient of its row's loss.
    """
    objective, targets = block.objective, block.targets
    z = block.logits.to(wide(block.logits.dtype))
    if block.bias is not None:
        z += block.bias
    cap_(z, objective.softcap)
    slope = cap_slope(z, objective.softcap) if magnify else None
    peak = z.amax(1).clamp_(min=torch.finfo(z.dtype).min)
    total = z.sum(1) if objective.smoothing else torch.zeros_like(peak)
    target = z.gather(1, targets.clamp(min=0)[:, None])[:, 0].where(targets >= 0, 0)
    put_at_targets(z.sub_(peak[:, None]).exp_(), targets, 0)
    summary = torch.stack([peak, z.sum(1), total, target])
    summaries = gather(summary) if gather else summary[None]
    if magnify:
        highest, share, floor, exact = objective.of_rows(*merge(summaries), block.classes)[1]
        share = share * (peak - highest).exp()
        torch.addcmul(-magnify * floor[:, None], z, magnify * share[:, None], out=z)
        put_at_targets(z, targets, magnify * exact)
        block.logits.copy_(z if slope is None else z.mul_(slope))
    return summaries


def merge(summaries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four numbers of a summary, over the classes of all shards."""
    peaks, masses, totals, targets = summaries.unbind(1)
    peak = peaks.amax(0)
    return peak, (masses * (peaks - peak).exp()).sum(0), totals.sum(0), targets.sum(0)


def scale_(tensor: Tensor, factor: Tensor) -> None:
    """Multiply by one number, which is not first rounded to the dtype of `tensor`."""
    tensor.mul_(factor.view(1))


def add_product_(out: Tensor, left: Tensor, right: Tensor, alpha: float, beta: float) -> None:
    """`out = beta * out + alpha * left @ right`, rounded once. `out` may have a wider dtype."""
    if out.is_cuda and out.dtype != left.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    else:
        torch.addmm(out, left.to(out.dtype), right.to(out.dtype), beta=beta, alpha=alpha, out=out)
