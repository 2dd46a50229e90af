"""The loss with three matrix products, which forms the gradients in the forward pass.

It takes a block of rows at a time. One product gives their logits, a kernel turns those into their
gradient in place, and two more products add that to the gradients of features and weight. The
backward pass has only to multiply the results by the gradient of the loss.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from roundel._kernels.softmax import rows as softmax
from roundel._kernels.softmax.choice import has_resident_kernels, row_kernels_for
from roundel._kernels.softmax.plain import wide
from roundel.nn._sharded import exchange
from roundel.nn._sharded.loss import Gradients, LossInputs, gradient_dtype

_BLOCKS = 4  # So a block takes a quarter of the memory that all logits would.
_BLOCK_BYTES = 1 << 30
# Every block reads and writes the weight's whole gradient. With fewer rows than this, that would
# take longer than the product does.
_FEWEST_GPU_ROWS, _FEWEST_CPU_ROWS = 1024, 128
_MOST_CLASSES = 1 << 19  # In bfloat16, the fewest rows then fill a block.
_NARROW, _MOST_NARROW_CPU_CLASSES = 512, 1 << 16
# After n blocks a bfloat16 sum has about sqrt((n + 1) / 2) times the error of one rounding.
_MOST_BFLOAT16_SUMS = 8


def is_quicker(weight: Tensor, dtype: torch.dtype, softcap: float | None) -> bool:
    """Whether this way suits a shard better than computing the logits again does."""
    classes, width = weight.shape
    if weight.is_cpu and width <= _NARROW:  # A block would be large beside the weight itself.
        return classes <= _MOST_NARROW_CPU_CLASSES
    if softcap is None and has_resident_kernels(weight.device, dtype, width):
        return False
    return classes <= _MOST_CLASSES


def block_rows(features: Tensor, classes: int) -> int:
    """How many rows a block has. All shards find the same, given the largest shard's `classes`."""
    fewest = _FEWEST_GPU_ROWS if features.is_cuda else _FEWEST_CPU_ROWS
    rows = min(-(-len(features) // _BLOCKS), _BLOCK_BYTES // (classes * features.element_size()))
    return min(max(rows, fewest), len(features))


def _magnification(inputs: LossInputs) -> float:
    """Small probabilities would underflow in float16. A z-loss needs room above 1."""
    if inputs.dtype != torch.float16:
        return 1.0
    return 2.0**8 if inputs.objective.z_loss else 2.0**15


def _new_gradients(
    features: Tensor, weight: Tensor, inputs: LossInputs, blocks: int, features_dtype: torch.dtype
) -> Gradients:
    """They are sums in the wide dtype, unless bfloat16 is asked for and loses little.

    A sum in float16 could underflow or overflow, since the scale of the loss is not yet known.
    """

    def new(wanted: bool, shape: torch.Size, dtype: torch.dtype | None) -> Tensor | None:
        narrow = dtype == inputs.dtype == torch.bfloat16
        dtype = dtype if narrow else wide(inputs.dtype)
        return features.new_empty(shape, dtype=dtype) if wanted else None

    alone, few = inputs.layout.size == 1, blocks <= _MOST_BFLOAT16_SUMS
    return (
        new(inputs.wanted[0], features.shape, features_dtype if alone else None),
        new(inputs.wanted[1], weight.shape, gradient_dtype(weight) if few else None),
        new(inputs.wanted[2], weight.shape[:1], None),
    )


def _loss_and_gradients(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    inputs: LossInputs,
    features_dtype: torch.dtype,
) -> tuple[Tensor, Gradients]:
    """The sum of the rows' losses, and this shard's gradients if that of the loss is 1."""
    layout, kernels = inputs.layout, row_kernels_for(features)
    step = block_rows(features, -(-inputs.classes // layout.size))
    begins = range(0, len(features), step)
    gradients = _new_gradients(features, weight, inputs, len(begins), features_dtype)
    of_features, of_weight, of_bias = gradients
    magnify = _magnification(inputs)
    alpha = inputs.row_factor / magnify
    weight = weight.to(inputs.dtype)
    bias = None if bias is None else bias.to(wide(inputs.dtype)).contiguous()

    def gather(summary: Tensor) -> Tensor:
        return exchange.gather(summary[None], layout.shards, f"{inputs.name} sums")[0]

    scratch, summaries = softmax.new_logits(features, step, len(weight)), []
    for begin in begins:
        span, beta = slice(begin, begin + step), float(begin > 0)
        logits = torch.mm(features[span], weight.T, out=scratch[: len(features[span])])
        block = softmax.Rows(logits, bias, inputs.targets[span], inputs.classes, inputs.objective)
        summaries.append(
            kernels.cross_entropy_(
                block, gather if layout.size > 1 else None, magnify if any(inputs.wanted) else None
            )
        )
        if of_features is not None:
            softmax.add_product_(of_features[span], logits, weight, alpha * layout.size, 0)
        if of_weight is not None:
            softmax.add_product_(of_weight, logits.T, features[span], alpha, beta)
        if of_bias is not None:
            sums = alpha * logits.sum(0, dtype=of_bias.dtype)
            of_bias.add_(sums) if begin else of_bias.copy_(sums)
    merged = softmax.merge(torch.cat(summaries, 2))
    return inputs.objective.of_rows(*merged, inputs.classes)[0].sum(), gradients


class RowCrossEntropy(torch.autograd.Function):
    """It computes what `loss.CrossEntropy` does. Every shard needs a class, and the batch a row."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, inputs: LossInputs
    ) -> Any:
        ctx.arguments = inputs, features.dtype
        with torch.autocast(weight.device.type, enabled=False):
            features, ctx.rows = inputs.gather_features(features)
            total, ctx.gradients = _loss_and_gradients(features, weight, bias, *ctx.arguments)
        ctx.save_for_backward(features, weight, bias)
        return inputs.mean_loss(total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> Any:
        inputs: LossInputs = ctx.arguments[0]
        outer = inputs.common_gradient(outer)
        # Autograd can keep the gradients without a copy only if nothing else refers to them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:  # An earlier backward pass took them, with retain_graph=True.
            with torch.autocast(outer.device.type, enabled=False):
                features, weight, bias = ctx.saved_tensors
                gradients = _loss_and_gradients(features, weight, bias, *ctx.arguments)[1]
        for gradient in gradients:
            if gradient is not None:
                row_kernels_for(gradient).scale_(gradient, outer)
        of_features = inputs.sum_features_gradient(gradients[0], ctx.rows)
        return of_features if ctx.needs_input_grad[0] else None, *gradients[1:], None
