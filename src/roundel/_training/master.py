"""Float32 copies of half-precision parameters, which the update works on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._kernels.reduction import HALF_TYPES

KEY = "master_weight"
"""The copy's name among a parameter's entries in `state_dict()["state"]`."""


class Masters:
    """A half parameter gets float32 gradients, and holds its copy while the optimizer runs.

    So the optimizer makes float32 state for it, and clipping and GradScaler see what it will.
    """

    def __init__(self) -> None:
        self.copies: dict[Tensor, Tensor] = {}
        self._halves: dict[Tensor, Tensor] = {}  # The parameters' own data, during an update.

    def adopt(self, optimizer: Optimizer) -> list[Tensor]:
        """Prepare the half parameters that are new, and return all."""
        halves = [p for g in optimizer.param_groups for p in g["params"] if p.dtype in HALF_TYPES]
        for parameter in halves:
            if parameter.grad_dtype != torch.float32:
                grad, parameter.grad = parameter.grad, None
                parameter.grad_dtype = torch.float32
                parameter.grad = None if grad is None else grad.float()
                state = optimizer.state.get(parameter, {})
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.dtype in HALF_TYPES:
                        state[key] = value.float()
        return halves

    def _current(self, parameter: Tensor) -> Tensor:
        """The copy, with any element that the user has since changed in the parameter."""
        half, copy = parameter.data, self.copies.get(parameter)
        if copy is None or copy.shape != half.shape:
            return half.float()
        copy = copy.to(half.device)
        return torch.where(copy.to(half.dtype) == half, copy, half, out=copy)

    def swap_in(self, optimizer: Optimizer) -> None:
        for parameter in self.adopt(optimizer):
            if parameter.requires_grad or parameter.grad is not None:
                self._halves[parameter] = parameter.data
                parameter.data = self._current(parameter)

    def swap_out(self) -> None:
        halves, self._halves = self._halves, {}
        for parameter, half in halves.items():
            copy, parameter.data = parameter.data, half
            if parameter.grad is not None or parameter in self.copies:
                self.copies[parameter] = copy
        if updated := [parameter for parameter in halves if parameter in self.copies]:
            with torch.no_grad():
                torch._foreach_copy_(updated, [self.copies[parameter] for parameter in updated])

    def save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Add the copies to `saved`, a fresh `state_dict()`."""
        for parameter, index in _indexed(optimizer, saved):
            if parameter in self.copies:
                saved["state"][index] = saved["state"].get(index, {}) | {
                    KEY: self._current(parameter)
                }

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Gives what the optimizer should load, and meanwhile keeps it from rounding that."""
        halves = {parameter: parameter.data for parameter in self.adopt(optimizer)}
        state, copies = dict(saved["state"]), {}
        for parameter, index in _indexed(optimizer, saved):
            if KEY in state.get(index, ()):
                state[index] = dict(state[index])
                copy = state[index].pop(KEY)
                if parameter in halves and copy.shape == parameter.shape:
                    copies[parameter] = torch.empty_like(parameter, dtype=torch.float32).copy_(copy)
        try:
            for parameter in halves:
                parameter.data = parameter.new_empty((), dtype=torch.float32).expand(
                    parameter.shape
                )
            yield saved | {"state": state}
            self.copies = copies
        finally:
            for parameter, half in halves.items():
                parameter.data = half


def _indexed(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        yield from zip(group["params"], packed["params"], strict=False)
