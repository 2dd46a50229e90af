"""An update policy says what happens around the optimizer's own `step()`."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._kernels.reduction import HALF_TYPES
from roundel._training.gradients.tracker import Tracker
from roundel._training.options import Options

KEY = "master_weight"
"""A master weight's name among a parameter's entries in `state_dict()["state"]`."""

PER_RANK = "per_rank"
"""The key in `state_dict()` of what each rank keeps for itself. No broadcast touches it."""


class UpdatePolicy:
    """The plain policy: every rank takes the same step, on gradients that have been reduced."""

    reduces_gradients = True
    extends_state = False  # Whether `state_dict()` has more than `copies` and the optimizer hold.
    keeps_masters = False  # Whether it keeps master weights.
    moves_unused = False  # Whether an update may change weights that have no gradient.

    def __init__(self) -> None:
        self.copies: dict[Tensor, Tensor] = {}  # Its own state for each parameter.

    def adopt(self, optimizer: Optimizer) -> object:
        """Prepare the parameters that are new."""

    def update(self, optimizer: Optimizer, tracker: Tracker, step: Callable[[], Any]) -> Any:
        return step()

    def unwrapped(self, optimizer: Optimizer) -> AbstractContextManager["UpdatePolicy"]:
        """Gives the innermost policy. Meanwhile the weights are as it sees them in an update."""
        return contextlib.nullcontext(self)

    def in_closure(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Surrounds a closure, which runs the model in the middle of an update."""
        return contextlib.nullcontext()

    def realign(self) -> None:
        """All ranks have just been given the root's optimizer state, and all call this."""

    def save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Add the policy's state to `saved`, a fresh `state_dict()`."""

    def loading(
        self, optimizer: Optimizer, saved: dict[str, Any]
    ) -> AbstractContextManager[dict[str, Any]]:
        """Surrounds `load_state_dict`, and gives what the optimizer itself should load."""
        return contextlib.nullcontext(saved)


class Adasum(UpdatePolicy):
    """Each rank steps on its own gradients, and the changes of the weights are combined."""

    reduces_gradients = False

    def update(self, optimizer: Optimizer, tracker: Tracker, step: Callable[[], Any]) -> Any:
        options = tracker.options
        queues = [queue for queue in tracker.queues if queue.buckets.parameters]
        before = [[p.detach().clone() for p in queue.buckets.parameters] for queue in queues]
        result = step()
        with torch.no_grad():
            for queue, weights in zip(queues, before, strict=True):
                changes = start.allreduce(
                    torch._foreach_sub(queue.buckets.parameters, weights),
                    op="adasum",
                    name=f"{queue.name}, changes",
                    compression=options.compression,
                    process_set=queue.process_set,
                    in_place=True,
                    under_join=options.under_join,
                    labels=tuple(queue.buckets.description),
                    context={"step": tracker.steps} if options.strict else None,
                    blocking=True,
                ).wait()
                torch._foreach_add_(weights, changes)
                torch._foreach_copy_(queue.buckets.parameters, weights)
        return result


class MasterWeights(UpdatePolicy):
    """Runs the `inner` policy on float32 copies of the half-precision parameters.

    Such a parameter gets float32 gradients, and holds its copy while the optimizer runs. So the
    optimizer makes float32 state for it, and clipping and GradScaler see what it will.
    """

    keeps_masters = True

    def __init__(self, inner: UpdatePolicy, copies: dict[Tensor, Tensor]) -> None:
        self.reduces_gradients, self.extends_state = inner.reduces_gradients, inner.extends_state
        self.copies = copies
        self._inner = inner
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

    def update(self, optimizer: Optimizer, tracker: Tracker, step: Callable[[], Any]) -> Any:
        try:
            self._swap_in(optimizer)
            return self._inner.update(optimizer, tracker, step)
        finally:
            self._swap_out()

    @contextlib.contextmanager
    def unwrapped(self, optimizer: Optimizer) -> Iterator[UpdatePolicy]:
        try:
            self._swap_in(optimizer)
            yield self._inner
        finally:
            self._swap_out()

    @contextlib.contextmanager
    def in_closure(self, optimizer: Optimizer) -> Iterator[None]:
        self._swap_out()
        yield
        self._swap_in(optimizer)

    @torch.inference_mode(False)
    def _current(self, parameter: Tensor) -> Tensor:
        """The copy, with any element that the user has since changed in the parameter."""
        half, copy = parameter.data, self.copies.get(parameter)
        if copy is None or copy.shape != half.shape:
            return half.float()
        copy = copy.to(half.device)
        return torch.where(copy.to(half.dtype) == half, copy, half, out=copy)

    def _swap_in(self, optimizer: Optimizer) -> None:
        for parameter in self.adopt(optimizer):
            if parameter.requires_grad or parameter.grad is not None:
                self._halves[parameter] = parameter.data
                parameter.data = self._current(parameter)

    def _swap_out(self) -> None:
        halves, self._halves = self._halves, {}
        for parameter, half in halves.items():
            copy, parameter.data = parameter.data, half
            if parameter.grad is not None or parameter in self.copies or self._inner.moves_unused:
                self.copies[parameter] = copy
        if updated := [parameter for parameter in halves if parameter in self.copies]:
            with torch.no_grad():
                torch._foreach_copy_(updated, [self.copies[parameter] for parameter in updated])

    def realign(self) -> None:
        self._inner.realign()

    def save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        self._inner.save(optimizer, saved)
        for parameter, index in indexed(optimizer, saved):
            if parameter in self.copies:
                saved["state"][index] = saved["state"].get(index, {}) | {
                    KEY: self._current(parameter)
                }

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Meanwhile the parameters look like float32 ones, so that no state is rounded."""
        halves = {parameter: parameter.data for parameter in self.adopt(optimizer)}
        state, copies = dict(saved["state"]), {}
        for parameter, index in indexed(optimizer, saved):
            if KEY in state.get(index, ()):
                state[index] = dict(state[index])
                copy = state[index].pop(KEY)
                if parameter in halves and copy.shape == parameter.shape:
                    with torch.inference_mode(False):
                        copies[parameter] = torch.empty_like(parameter, dtype=torch.float32)
                    copies[parameter].copy_(copy)
        try:
            for parameter in halves:
                parameter.data = parameter.new_empty((), dtype=torch.float32).expand(
                    parameter.shape
                )
            with self._inner.loading(optimizer, saved | {"state": state}) as rest:
                yield rest
            self.copies.clear()
            self.copies.update(copies)
        finally:
            for parameter, half in halves.items():
                parameter.data = half


def policy_for(
    options: Options, earlier: UpdatePolicy | None, policy: UpdatePolicy | None = None
) -> UpdatePolicy:
    """`earlier` is the policy of an optimizer that is wrapped again, whose master weights stay.

    `policy` takes the place of the plain one.
    """
    policy = policy or (Adasum() if options.op == "adasum" else UpdatePolicy())
    if options.master_weights or isinstance(earlier, MasterWeights):
        return MasterWeights(policy, earlier.copies if earlier else {})
    return policy


def indexed(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each parameter with its number in `saved`, a `state_dict()`."""
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        yield from zip(group["params"], packed["params"], strict=False)
