"""Tells whether gradients are being accumulated, which a checkpoint would lose."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from roundel._collectives.verbs.forms import eager

_watches: "weakref.WeakSet[AccumulationWatch]" = weakref.WeakSet()


@eager
def _after_a_step(*_: Any) -> None:
    for watch in _watches:
        watch.updated = True


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_a_step)  # Wrappers often have no hooks of their own.


class AccumulationWatch:
    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.updated = False
        """Whether an optimizer has stepped since the last `look`."""
        self._optimizers = optimizers
        self._accumulating = False
        self._seen = self._first_gradient()
        _install_hook()
        _watches.add(self)

    def look(self) -> bool:
        """Call it once in each pass of the loop. True from a backward pass to the next update."""
        before, self._seen = self._seen, self._first_gradient()
        has_added = self._accumulating or self._seen != before
        self._accumulating = has_added and self._seen is not None and not self.updated
        self.updated = False
        return self._accumulating

    def _first_gradient(self) -> tuple[int, int] | None:
        """Its identity and version, one of which changes when a backward pass adds to it."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        gradients = (p.grad for group in groups for p in group["params"] if p.grad is not None)
        return next(((id(gradient), gradient._version) for gradient in gradients), None)
