"""The mean cross-entropy of logits that are spread over ranks, with four matrix products.

Forward keeps a few numbers for each row. Backward computes the logits again, a block of classes at
a time, so the weight gradient of a class is summed over the whole batch in one product and rounded
once. The target's logit takes no part in the blocks' sums, since a margin changes it.

`row_loss` has the way with three products, which shares `LossInputs` with this one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from roundel._collectives.process_set import global_process_set
from roundel._kernels.softmax import plain as softmax
from roundel._kernels.softmax.choice import kernels_for
from roundel._kernels.softmax.objective import Objective, capped
from roundel.nn._sharded import exchange
from roundel.nn._sharded.layout import Layout

_SMALLEST_NORM = 1e-12  # As in functional.normalize.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # Of features, weight and bias.


class Margin(NamedTuple):
    """Logits are scale * cos(angle), and the target's is scale * (cos(angle + arc) - cosine)."""

    scale: float
    cosine: float
    arc: float

    def apply(self, logit: Tensor) -> tuple[Tensor, Tensor | float]:
        """The target's logit with the margin, and its derivative by the logit without."""
        if not self.arc:
            return logit - self.scale * self.cosine, 1.0
        cos, cos_arc, sin_arc = logit / self.scale, math.cos(self.arc), math.sin(self.arc)
        sin = (1 - cos * cos).clamp_(min=torch.finfo(cos.dtype).eps).sqrt_()
        # Past pi the cosine would rise again, and reward a sample for being far from its class.
        within = cos > -cos_arc
        shifted = torch.where(within, cos * cos_arc - sin * sin_arc, cos - self.arc * sin_arc)
        slope = torch.where(within, cos_arc + sin_arc * cos / sin, 1.0)
        return self.scale * (shifted - self.cosine), slope


class LossInputs(NamedTuple):
    """Everything about one call but the tensors that have gradients."""

    name: str
    layout: Layout
    dtype: torch.dtype  # Of the products' operands.
    targets: Tensor  # For the rows of all shards: the row of this rank's weight, or -1.
    classes: int  # Of all shards.
    divisor: float  # Of the sum of all ranks' losses. It is usually the number of counted rows.
    wanted: tuple[
        bool, bool, bool
    ]  # The gradients of any rank's features, the weight and the bias.
    objective: Objective
    margin: Margin | None
    norms: Tensor | None  # The `class_norms`, if they are known already.

    @property
    def row_factor(self) -> float:
        """How much a row counts in a shard's gradient, which is then averaged over its replicas."""
        return self.layout.job_size // self.layout.size / (self.divisor or 1)

    def gather_features(self, features: Tensor) -> tuple[Tensor, Sequence[int]]:
        features = features.to(self.dtype).contiguous()
        return exchange.gather(features, self.layout.shards, f"{self.name} features")

    def mean_loss(self, total: Tensor) -> Tensor:
        total = exchange.reduce(total, "sum", self.layout.replicas, f"{self.name} loss")
        return total / self.divisor

    def common_gradient(self, outer: Tensor) -> Tensor:
        """Ranks may weigh the loss differently. As in data parallelism, their mean counts."""
        self.layout.require_current(self.name)
        name = f"gradient of {self.name} loss"
        return exchange.reduce(outer, "average", global_process_set, name)

    def sum_features_gradient(self, part: Tensor | None, rows: Sequence[int]) -> Tensor | None:
        """The gradient of this rank's features, from each shard's `part` of that of all rows."""
        if part is None:
            return None
        return exchange.sum_own_rows(part, rows, self.layout.shards, f"gradient of {self.name}")


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """It is float32 for a 16-bit weight that has a master weight."""
    return (weight.grad_dtype if weight.is_leaf else None) or weight.dtype


def class_norms(weight: Tensor) -> Tensor:
    weight, wide = weight.detach(), softmax.wide(weight.dtype)
    if weight.is_cuda:
        norms = torch.linalg.vector_norm(weight, 2, 1, dtype=wide)
    else:  # In parts, since the CPU would cast the whole shard first.
        norms = torch.cat(
            [torch.linalg.vector_norm(w, 2, 1, dtype=wide) for w in weight.split(4096)]
        )
    return norms.clamp_(min=_SMALLEST_NORM)


class Logits:
    """The logits of one shard, block by block. With `scale`, the weight's rows are normalised."""

    def __init__(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float | None,
        norms: Tensor | None = None,
        softcap: float | None = None,
    ) -> None:
        self.features, self.weight, self.softcap = features, weight, softcap
        self.wide = softmax.wide(features.dtype)
        self.bias = None if bias is None else bias.to(self.wide).contiguous()
        self.gain, self.norms = None, norms
        if scale is not None:
            self.norms = class_norms(weight) if norms is None else norms
            self.gain = scale / self.norms

    def blocks(self, step: int, targets: Tensor) -> Iterator[tuple[slice, softmax.Block]]:
        """On the CPU, a block's logits last only until the next block's are computed."""
        scratch = None
        if self.features.is_cpu:  # A new buffer for each block would fragment malloc's heap.
            length = len(self.features) * min(step, len(self.weight))
            scratch = self.features.new_empty(length, dtype=self.wide)
        for first in range(0, len(self.weight) if len(self.features) else 0, step):
            span = slice(first, first + step)
            weight = self.weight[span].to(self.features.dtype)
            gain, bias = (None if x is None else x[span] for x in (self.gain, self.bias))
            yield (
                span,
                softmax.Block(
                    self.features, weight, gain, bias, targets, first, scratch, self.softcap
                ),
            )

    def at(self, targets: Tensor) -> Tensor:
        """One logit for each row, which means nothing where the target is -1."""
        if not len(self.weight):
            return self.features.new_zeros(len(targets), dtype=self.wide)
        rows = self.weight[targets].to(self.features.dtype)
        logit = (self.features.to(self.wide) * rows).sum(1)
        if self.gain is not None:
            logit *= self.gain[targets]
        return capped(logit if self.bias is None else logit + self.bias[targets], self.softcap)


def _loss_and_terms(logits: Logits, inputs: LossInputs) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, and the terms from which `differentiate` finds its gradient."""
    kernels = kernels_for(logits.features, logits.softcap)
    shards, smoothing, parts = inputs.layout.shards, inputs.objective.smoothing, []
    for _, block in logits.blocks(kernels.block_classes(logits.features), inputs.targets):
        parts.append(kernels.summarize(block, smoothing > 0))
        if len(parts) > 32:  # Merge them, or their memory grows with rows times classes.
            peak = (joined := torch.cat(parts))[:, 0].amax(0)
            parts = [torch.stack([peak, *_sums(joined, peak)])[None]]
    # These small steps come last, so that they are queued while a GPU works on the blocks.
    plain = logits.at(inputs.targets)
    target, slope = inputs.margin.apply(plain) if inputs.margin else (plain, 1.0)
    own, zero = inputs.targets >= 0, torch.zeros_like(plain)
    peak = target.where(own, torch.finfo(plain.dtype).min)
    parts.append(torch.stack([peak, zero, (target - plain).where(own, 0)])[None])
    joined = torch.cat(parts)
    peak = exchange.reduce(joined[:, 0].amax(0), "max", shards, f"{inputs.name} peaks")
    sums = torch.stack([*_sums(joined, peak), target.where(own, 0), zero + len(logits.weight)])
    others, total, target, classes = exchange.reduce(sums, "sum", shards, f"{inputs.name} sums")
    losses, terms = inputs.objective.of_rows(peak, others, total, target, classes)
    terms[3] *= slope
    return losses.sum(), terms


def _sums(parts: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    """Over all parts: the sum of exp(logit - peak), and the sum of the logits."""
    return (parts[:, 1] * (parts[:, 0] - peak).exp()).sum(0), parts[:, 2].sum(0)


def _gradients(logits: Logits, targets: Tensor, terms: Tensor, wanted: Sequence[bool]) -> Gradients:
    """That of the features is only this shard's part of it."""
    features, weight = logits.features, logits.weight
    kernels = kernels_for(features, logits.softcap)
    new = weight.new_empty if len(features) else weight.new_zeros
    of_features = torch.zeros_like(features, dtype=logits.wide) if wanted[0] else None
    of_weight = new(weight.shape, dtype=gradient_dtype(weight)) if wanted[1] else None
    of_bias = new(len(weight), dtype=logits.wide) if wanted[2] else None
    for span, block in logits.blocks(kernels.block_classes(features), targets):
        dlogits = kernels.differentiate(block, terms)
        if of_features is not None:
            of_features += softmax.product(dlogits, block.weight, torch.empty_like(of_features))
        if of_weight is not None:
            softmax.product(dlogits.T, features, of_weight[span])
            if logits.norms is not None:
                kernels.project(of_weight[span], weight[span], logits.norms[span])
        if of_bias is not None:
            of_bias[span] = dlogits.sum(0, dtype=logits.wide)
        del dlogits  # Otherwise two blocks would be in memory at once.
    return of_features, of_weight, of_bias


class CrossEntropy(torch.autograd.Function):
    """Its gradients are scaled for an optimizer that averages each parameter over its holders.

    Features get theirs times the job's size, and shards theirs times the number of replicas.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, inputs: LossInputs
    ) -> Any:
        scale = inputs.margin.scale if inputs.margin else None
        with torch.autocast(weight.device.type, enabled=False):
            features, rows = inputs.gather_features(features)
            logits = Logits(features, weight, bias, scale, inputs.norms, inputs.objective.softcap)
            total, terms = _loss_and_terms(logits, inputs)
        ctx.inputs, ctx.rows, ctx.scale = inputs, rows, scale
        ctx.save_for_backward(features, weight, bias, logits.norms, terms)
        return inputs.mean_loss(total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> Any:
        inputs: LossInputs = ctx.inputs
        outer = inputs.common_gradient(outer)
        features, weight, bias, norms, terms = ctx.saved_tensors
        terms = terms.clone()
        terms[1:] *= outer * inputs.row_factor
        with torch.autocast(weight.device.type, enabled=False):
            logits = Logits(features, weight, bias, ctx.scale, norms, inputs.objective.softcap)
            of_features, *others = _gradients(logits, inputs.targets, terms, inputs.wanted)
        if of_features is not None:
            of_features *= inputs.layout.size
        of_features = inputs.sum_features_gradient(of_features, ctx.rows)
        return of_features if ctx.needs_input_grad[0] else None, *others, None
