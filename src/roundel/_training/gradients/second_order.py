"""Derivatives of reduced gradients, for `backward(create_graph=True)`.

Such a gradient holds the result of all ranks, but its graph leads back through this rank's loss
alone. So whatever flows back into it is reduced first, as for any allreduce. A later `backward()`
then reduces what reaches the parameters, as it always does. `torch.autograd.grad` runs no such
hook, so there the derivatives with respect to the parameters are reduced here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.verbs.reducing import grouped_allreduce
from roundel._training import internals
from roundel._training.options import Options


class _Reduced(torch.autograd.Function):
    """Passes on the first `count` inputs. The rest are parameters, which every rank must reach."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], count: int, *inputs: Tensor) -> Any:
        ctx.backward_ = backward
        return tuple(grad.detach() for grad in inputs[:count])

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> Any:
        return None, None, *ctx.backward_(vectors)


class SecondOrder:
    def __init__(self, options: Options) -> None:
        self._op = options.op
        self._hooked: dict[ProcessSet, int] = {}  # The backward pass that has its hooks already.

    def attach(self, name: str, process_set: ProcessSet, parameters: Sequence[Tensor]) -> None:
        """The gradients of `parameters` have just been reduced."""
        dense = [p for p in parameters if p.grad is not None and not p.grad.is_sparse]
        grads = [p.grad for p in dense if p.grad is not None]
        results = self._reduced(f"{name}, derivative", process_set, dense, grads)
        for parameter, result in zip(dense, results, strict=True):
            parameter.grad = result

    def _reduced(
        self, name: str, process_set: ProcessSet, parameters: list[Tensor], grads: list[Tensor]
    ) -> Sequence[Tensor]:
        backward = functools.partial(self._backward, name, process_set, parameters)
        with torch.enable_grad():
            return _Reduced.apply(backward, len(grads), *grads, *parameters) if grads else ()

    def _backward(
        self, name: str, process_set: ProcessSet, parameters: list[Tensor], vectors: list[Tensor]
    ) -> list[Tensor | None]:
        returned = [p.requires_grad and internals.gradient_is_returned(p) for p in parameters]
        task = internals.graph_task()

        def reduce(index: int, derivative: Tensor) -> Tensor | None:
            if internals.graph_task() != task:
                return None
            result, label = derivative.clone(), f"{name} {index}"
            # It is not waited for yet, since ranks may reach the parameters in different orders.
            handle = start.allreduce(
                [result.data], op=self._op, name=label, process_set=process_set, in_place=True
            )
            internals.before_backward_returns(handle.wait)
            if torch.is_grad_enabled():
                return self._reduced(label, process_set, parameters, [result])[0]
            return result

        if self._hooked.get(process_set) != task:
            self._hooked[process_set] = task
            for index, parameter in enumerate(parameters):
                if returned[index]:
                    hook = parameter.register_hook(functools.partial(reduce, index))
                    internals.before_backward_returns(hook.remove)
        # With `autograd.grad`, every rank asks for the same derivative, not for its part of a sum.
        op = "average" if any(returned) else self._op
        return [
            *grouped_allreduce(vectors, op=op, name=name, process_set=process_set),
            *(
                torch.zeros_like(p) if r else None
                for p, r in zip(parameters, returned, strict=True)
            ),
        ]
