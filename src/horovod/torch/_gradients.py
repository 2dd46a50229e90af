"""Horovod's gradients, which old scripts have tuned their learning rates to.

Compared with the true derivatives that `roundel.*` gives, those of allgather and broadcast are N
times smaller, and that of reducescatter is N times larger. Allreduce applies its own op to the
gradient, whichever op that is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import roundel
from horovod.common._conventions import reducescatter_gradient_factor
from horovod.common.exceptions import HorovodInternalError
from roundel import Handle, ProcessSet
from roundel._adapter import runtime


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient / ctx.divisor, None


@runtime.eager
def with_mean_gradient(result: Any, process_set: ProcessSet) -> Any:
    """Make a collective pass back the mean of the ranks' gradients of `result`, not their sum."""
    if not getattr(result, "requires_grad", False):
        return result
    return _DivideGradient.apply(result, process_set.size())


def allreduce(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    def rule(incoming: list[Tensor], name: str) -> list[Tensor]:
        return allreduce(incoming, **runtime.backward_options(options, name)).wait()

    return runtime.with_gradient(runtime.start_allreduce(values, **options), values, rule)


def plain_reducescatter(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    """Outside autograd."""
    if runtime.op_name(options["op"]) == "adasum":
        raise HorovodInternalError("reducescatter cannot use Adasum. Use allreduce, or another op.")
    return runtime.start_reducescatter(values, **options)


def reducescatter(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    process_set = options["process_set"]
    if runtime.op_name(options["op"]) in ("min", "max", "product"):
        # Horovod has none of these, so they get their true derivatives.
        factors = {f"{key}_factor": options.pop(key) for key in ("prescale", "postscale")}
        del options["blocking"]
        return roundel.grouped_reducescatter_async(values, **options, **factors)

    def rule(incoming: list[Tensor], name: str) -> list[Tensor]:
        wholes = roundel.grouped_allgather(incoming, name=name, process_set=process_set)
        factor = reducescatter_gradient_factor(options)
        return [with_mean_gradient(whole, process_set) * factor for whole in wholes]

    return runtime.with_gradient(plain_reducescatter(values, **options), values, rule)
