"""Keeps gradients that are already reduced out of the next reduction.

When passes pile up with no `zero_grad()` between, a gradient is the last result plus this rank's
new part. An average leaves the old result as it is. A sum would count it once for each rank, so
there it is set aside and added back.
"""

import functools
import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from roundel._training.gradients.shard import GradientShard
from roundel._training.internals import add_hook


def _before_accumulating(reference: "weakref.ref[Accumulation]", key: int, _: Tensor) -> None:
    if accumulation := reference():
        accumulation.note(key)


def is_cleared(grad: Tensor | None) -> bool:
    if isinstance(grad, GradientShard):
        return grad.share.zeroed and grad.share.unreduced is None
    return grad is None or not (grad._values() if grad.is_sparse else grad).any()


class Accumulation:
    """Its tables are by the `id` of parameters. It holds those until told to `keep` others."""

    def __init__(self) -> None:
        self.in_use = False  # Whether any reduction has been a sum.
        self.aside: set[int] = set()  # What the reduction in progress has set aside already.
        self._parameters: dict[int, Tensor] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self._results: dict[int, tuple[weakref.ref[Tensor], int] | None] = {}
        self._old: dict[int, Tensor] = {}

    def keep(self, ids: Collection[int] = ()) -> None:
        for key in self._parameters.keys() - ids:
            self._hooks.pop(key).remove()
            self.forget([self._parameters.pop(key)])

    __del__ = keep

    def forget(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._results.pop(id(parameter), None)
            self._old.pop(id(parameter), None)

    def after_step(self) -> None:
        """From now on, a gradient that the user replaces or fills is this rank's own."""
        for key in list(self._results):
            if (grad := self._parameters[key].grad) is None:
                del self._results[key]
            else:
                self._results[key] = weakref.ref(grad), grad._version

    def _take_result(self, key: int, *, accumulating: bool) -> Tensor | None:
        if key not in self._results:
            return None
        seen, grad = self._results.pop(key), self._parameters[key].grad
        if seen is None or grad is None:
            return grad
        return grad if seen[0]() is grad and (accumulating or seen[1] == grad._version) else None

    def note(self, key: int) -> None:
        """Autograd is about to add to this parameter's gradient."""
        if (result := self._take_result(key, accumulating=True)) is not None:
            self._old[key] = result.detach().clone()
        elif key in self._old and is_cleared(self._parameters[key].grad):
            del self._old[key]

    @torch.no_grad()
    def set_aside(self, parameters: Iterable[Tensor]) -> None:
        """Leave only what is new in these gradients."""
        for parameter in parameters:
            key, grad = id(parameter), parameter.grad
            if key in self.aside:
                continue
            self.aside.add(key)
            if key in self._old:
                if grad is None or is_cleared(grad):
                    del self._old[key]
                else:
                    grad.sub_(self._old[key])
            elif (result := self._take_result(key, accumulating=False)) is not None:
                self._old[key], parameter.grad = result, None

    @torch.no_grad()
    def add_back(self, parameters: Iterable[Tensor]) -> None:
        """The gradients of `parameters` have been reduced."""
        self.in_use = True
        for parameter in parameters:
            key, grad = id(parameter), parameter.grad
            if (old := self._old.pop(key, None)) is not None:
                if grad is None or grad.is_sparse:
                    parameter.grad = old if grad is None else old + grad
                else:
                    grad.add_(old)
            if isinstance(parameter.grad, GradientShard):  # It keeps new gradients apart itself.
                continue
            if key not in self._parameters:
                self._parameters[key] = parameter
                hook = functools.partial(_before_accumulating, weakref.ref(self), key)
                self._hooks[key] = add_hook(parameter, Tensor.register_hook, hook)
            self._results[key] = None
