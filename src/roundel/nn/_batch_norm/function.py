"""Batch normalization of a batch that is shared out among replicas and ranks, for autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.verbs import gradients
from roundel.nn._batch_norm import kernels
from roundel.nn._transfer import add_up, move


class Share(NamedTuple):
    """One replica's part of the batch, with its weight and bias in the type of the statistics."""

    x: Tensor
    weight: Tensor
    bias: Tensor


class Pool(NamedTuple):
    """Who else holds a part of the batch, and the name under which they meet."""

    name: str
    ranks: ProcessSet | None

    def total(self, parts: Sequence[Tensor], what: str) -> Tensor:
        """The sum over replicas and ranks, on the first part's device. It is differentiable."""
        total = add_up(parts, parts[0].device)
        if self.ranks is not None:
            name = f"{what} of {self.name}"
            (total,) = gradients.allreduce(
                [total], op="sum", name=name, process_set=self.ranks, blocking=True
            ).wait()
        return total


class Statistics(NamedTuple):
    """Of the whole batch, in float64. The count stays on the device, so the host need not wait."""

    total: Tensor  # How many values each channel has.
    mean: Tensor
    variance: Tensor


@torch.no_grad()
def pooled_statistics(xs: Sequence[Tensor], pool: Pool) -> Statistics | None:
    """None if the whole batch is empty."""
    channels, device = xs[0].shape[1], xs[0].device
    filled = [x for x in xs if x.numel()]
    rows = torch.empty(len(filled), 3, channels, dtype=torch.float64, device=device)
    for row, x in zip(rows, filled, strict=True):
        row[0].fill_(x.numel() // channels)
        row[1], row[2] = (move(moment, device) for moment in kernels.moments(x))
    if pool.ranks is not None:
        (rows,), _ = start.allgather(
            [rows], name=pool.name, process_set=pool.ranks, skip_joined=True, blocking=True
        ).wait()
    if not len(rows):
        return None
    counts, means, variances = rows.unbind(1)
    count = counts[:, 0].sum()
    # Only a rank with next to no data has to look, and if the count is one, that is every rank.
    if len(rows) == 1 and sum(x.numel() for x in xs) <= channels and count.item() == 1:
        raise ValueError(
            f"{pool.name} needs more than 1 value per channel to compute a variance, and all "
            "ranks together have 1. Use a larger batch, drop the last one, or call eval()."
        )
    weights = counts / count
    mean = (weights * means).sum(0)
    apart = means - mean
    return Statistics(count, mean, (weights * variances.addcmul(apart, apart)).sum(0))


def normalize(
    shares: Sequence[Share], statistics: Statistics, eps: float, pool: Pool, link: Tensor | None
) -> tuple[list[Tensor], Tensor]:
    """Each share's output, and a new link.

    A call that is given the link of an earlier one has its backward before that one's. Ranks
    thereby reach their collectives in one order, however the replicas' graphs interleave.
    """
    flat = [tensor for share in shares for tensor in share]
    *outputs, new_link = _Normalize.apply(statistics, eps, pool, link, *flat)
    return outputs, new_link


def _shares(flat: Sequence[Tensor]) -> list[Share]:
    return [Share(*flat[i : i + 3]) for i in range(0, len(flat), 3)]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, statistics: Statistics, eps: float, pool: Pool, _: Tensor | None, *flat: Tensor
    ) -> tuple[Tensor, ...]:
        shares = _shares(flat)
        both = torch.stack([statistics.mean, (statistics.variance + eps).rsqrt()])
        ctx.scaling = [move(both.to(weight.dtype), x.device).unbind() for x, weight, _ in shares]
        ctx.count, ctx.eps, ctx.pool = statistics.total, eps, pool
        ctx.save_for_backward(*flat)
        ctx.set_materialize_grads(False)
        outputs = [
            kernels.normalize(x, mean, invstd, weight, bias)
            for (x, weight, bias), (mean, invstd) in zip(shares, ctx.scaling, strict=True)
        ]
        return *outputs, both.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(dy is None for dy in incoming[:-1]):  # Reached through its link alone.
            return (None,) * len(ctx.needs_input_grad)
        shares = _shares(ctx.saved_tensors)
        dys = [
            torch.zeros_like(share.x) if dy is None else _laid_out(dy, share.x)
            for dy, share in zip(incoming[:-1], shares, strict=True)
        ]
        rule = _differentiable_backward if torch.is_grad_enabled() else _backward
        return None, None, None, None, *rule(ctx, shares, dys)


def _laid_out(dy: Tensor, x: Tensor) -> Tensor:
    return dy if dy.stride() == x.stride() else torch.empty_like(x).copy_(dy)


def _backward(ctx: Any, shares: Sequence[Share], dys: Sequence[Tensor]) -> list[Tensor | None]:
    arguments = [
        (dy, x, mean, invstd, weight)
        for dy, (x, weight, _), (mean, invstd) in zip(dys, shares, ctx.scaling, strict=True)
    ]
    sums = [kernels.gradient_sums(*own) for own in arguments]
    averages = ctx.pool.total(sums, "gradient") / ctx.count
    results: list[Tensor | None] = []
    for own, (dbias, dweight), wanted in zip(
        arguments, sums, ctx.needs_input_grad[4::3], strict=True
    ):
        dx = kernels.input_gradient(*own, move(averages, dbias.device)) if wanted else None
        results += [dx, dweight, dbias]
    return results


def _differentiable_backward(
    ctx: Any, shares: Sequence[Share], dys: Sequence[Tensor]
) -> list[Tensor | None]:
    """For `create_graph=True`: the statistics are formed again, this time inside the graph."""
    axes = [0, *range(2, dys[0].dim())]

    def average(parts: Sequence[Tensor], what: str) -> list[Tensor]:
        result = ctx.pool.total([part.sum(axes) for part in parts], what) / ctx.count
        return [kernels.spread(move(result, part.device), part) for part in parts]

    xs = [x.to(weight.dtype) for x, weight, _ in shares]
    dys = [dy.to(x.dtype) for dy, x in zip(dys, xs, strict=True)]
    centred = list(map(torch.sub, xs, average(xs, "mean")))
    invstds = [(v + ctx.eps).rsqrt() for v in average([c * c for c in centred], "variance")]
    normals = list(map(torch.mul, centred, invstds))
    products = list(map(torch.mul, dys, normals))
    shifts, tilts = average(dys, "bias gradient"), average(products, "weight gradient")
    results: list[Tensor | None] = []
    for i, (x, weight, _) in enumerate(shares):
        dx = (dys[i] - shifts[i] - normals[i] * tilts[i]) * invstds[i] * kernels.spread(weight, x)
        results += [dx.to(x.dtype), products[i].sum(axes), dys[i].sum(axes)]
    return results
