"""Batch normalization of a batch that is divided among replicas and ranks, for autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.verbs import gradients
from roundel.nn._batch_norm import kernels
from roundel.nn._transfer import add_up, move


class Part(NamedTuple):
    """One replica's part of the batch, with its weight and bias in the type of the statistics."""

    x: Tensor
    weight: Tensor
    bias: Tensor


class Group(NamedTuple):
    """The ranks that hold parts of the batch, if there are others, and the name of their calls."""

    name: str
    ranks: ProcessSet | None

    def total(self, tensors: Sequence[Tensor], what: str) -> Tensor:
        """The sum over replicas and ranks, on the first one's device. It is differentiable."""
        total = add_up(tensors, tensors[0].device)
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
def global_statistics(xs: Sequence[Tensor], group: Group) -> Statistics | None:
    """None if the whole batch is empty."""
    channels, device = xs[0].shape[1], xs[0].device
    filled = [x for x in xs if x.numel()]
    rows = torch.empty(len(filled), 3, channels, dtype=torch.float64, device=device)
    for row, x in zip(rows, filled, strict=True):
        row[0].fill_(x.numel() // channels)
        row[1], row[2] = (move(moment, device) for moment in kernels.moments(x))
    if group.ranks is not None:
        (rows,), _ = start.allgather(
            [rows], name=group.name, process_set=group.ranks, skip_joined=True, blocking=True
        ).wait()
    if not len(rows):
        return None
    counts, means, variances = rows.unbind(1)
    count = counts[:, 0].sum()
    # Reading the count waits for the GPU, so only ranks with one value or none read it.
    if len(rows) == 1 and sum(x.numel() for x in xs) <= channels and count.item() == 1:
        raise ValueError(
            f"{group.name} needs more than 1 value per channel to compute a variance, and all "
            "ranks together have 1. Use a larger batch, drop the last one, or call eval()."
        )
    weights = counts / count
    mean = (weights * means).sum(0)
    apart = means - mean
    return Statistics(count, mean, (weights * variances.addcmul(apart, apart)).sum(0))


def normalize(
    parts: Sequence[Part],
    statistics: Statistics,
    eps: float,
    group: Group,
    dependency: Tensor | None,
) -> tuple[list[Tensor], Tensor]:
    """Each part's output, and an empty tensor to pass to the next call as `dependency`.

    Autograd then runs the later call's backward first. So ranks reach their collectives in one
    order, however the replicas' graphs interleave.
    """
    flat = [tensor for part in parts for tensor in part]
    *outputs, new_dependency = _Normalize.apply(statistics, eps, group, dependency, *flat)
    return outputs, new_dependency


def _parts(flat: Sequence[Tensor]) -> list[Part]:
    return [Part(*flat[i : i + 3]) for i in range(0, len(flat), 3)]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, statistics: Statistics, eps: float, group: Group, _: Tensor | None, *flat: Tensor
    ) -> tuple[Tensor, ...]:
        parts = _parts(flat)
        both = torch.stack([statistics.mean, (statistics.variance + eps).rsqrt()])
        ctx.scaling = [move(both.to(weight.dtype), x.device).unbind() for x, weight, _ in parts]
        ctx.count, ctx.eps, ctx.group = statistics.total, eps, group
        ctx.save_for_backward(*flat)
        ctx.set_materialize_grads(False)
        outputs = [
            kernels.normalize(x, mean, invstd, weight, bias)
            for (x, weight, bias), (mean, invstd) in zip(parts, ctx.scaling, strict=True)
        ]
        return *outputs, both.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(dy is None for dy in incoming[:-1]):  # Reached through its dependency alone.
            return (None,) * len(ctx.needs_input_grad)
        parts = _parts(ctx.saved_tensors)
        dys = [
            torch.zeros_like(part.x) if dy is None else _laid_out(dy, part.x)
            for dy, part in zip(incoming[:-1], parts, strict=True)
        ]
        rule = _differentiable_backward if torch.is_grad_enabled() else _backward
        return None, None, None, None, *rule(ctx, parts, dys)


def _laid_out(dy: Tensor, x: Tensor) -> Tensor:
    return dy if dy.stride() == x.stride() else torch.empty_like(x).copy_(dy)


def _backward(ctx: Any, parts: Sequence[Part], dys: Sequence[Tensor]) -> list[Tensor | None]:
    arguments = [
        (dy, x, mean, invstd, weight)
        for dy, (x, weight, _), (mean, invstd) in zip(dys, parts, ctx.scaling, strict=True)
    ]
    sums = [kernels.gradient_sums(*own) for own in arguments]
    averages = ctx.group.total(sums, "gradient") / ctx.count
    results: list[Tensor | None] = []
    for own, (dbias, dweight), wanted in zip(
        arguments, sums, ctx.needs_input_grad[4::3], strict=True
    ):
        dx = kernels.input_gradient(*own, move(averages, dbias.device)) if wanted else None
        results += [dx, dweight, dbias]
    return results


def _differentiable_backward(
    ctx: Any, parts: Sequence[Part], dys: Sequence[Tensor]
) -> list[Tensor | None]:
    """For `create_graph=True`: the statistics are formed again, this time inside the graph."""
    axes = [0, *range(2, dys[0].dim())]

    def average(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
        result = ctx.group.total([x.sum(axes) for x in tensors], what) / ctx.count
        return [kernels.per_channel(move(result, x.device), x) for x in tensors]

    xs = [x.to(weight.dtype) for x, weight, _ in parts]
    dys = [dy.to(x.dtype) for dy, x in zip(dys, xs, strict=True)]
    centred = list(map(torch.sub, xs, average(xs, "mean")))
    invstds = [(v + ctx.eps).rsqrt() for v in average([c * c for c in centred], "variance")]
    normals = list(map(torch.mul, centred, invstds))
    products = list(map(torch.mul, dys, normals))
    mean_dys, mean_products = average(dys, "bias gradient"), average(products, "weight gradient")
    results: list[Tensor | None] = []
    for i, (x, weight, _) in enumerate(parts):
        scale = invstds[i] * kernels.per_channel(weight, x)
        dx = (dys[i] - mean_dys[i] - normals[i] * mean_products[i]) * scale
        results += [dx.to(x.dtype), products[i].sum(axes), dys[i].sum(axes)]
    return results
