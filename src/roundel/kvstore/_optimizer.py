"""Steps some of a store's keys with a `torch.optim` optimizer, and leaves the others alone."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, optim

from roundel._kernels.reduction import HALF_TYPES
from roundel._training.optimizer import Distributed
from roundel._training.options import Options as Reduction
from roundel.checkpoint import CheckpointError
from roundel.kvstore._entry import Entry, Key, Options, Update
from roundel.kvstore._rules import Rule, check_optimizer

# These treat each element alone, and their state starts at zero or is made with the optimizer.
# So a step on some rows of a weight and of its state is a step that leaves the others untouched.
_BY_ROWS = (
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)
_NOT_OPTIONS = ("params", "param_names")
_STANDARD = ("state", "param_groups")  # The keys of every optimizer's `state_dict()`.


def _check(optimizer: Any, entries: Mapping[Key, Entry]) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(
            f"set_optimizer takes a torch.optim optimizer, not {optimizer!r:.80}. For a function, "
            "use set_updater()."
        )
    if isinstance(optimizer, optim.LBFGS):
        raise ValueError(
            "set_optimizer: LBFGS evaluates the loss itself, which a store cannot. Use "
            "DistributedOptimizer on the model instead."
        )
    own = {id(entry.value) for entry in entries.values()}
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "set_optimizer: the optimizer has a parameter that is not the store's. Call init() "
            "first, and build the optimizer on store.parameters()."
        )


def _reduction_of(optimizer: Distributed, entries: Mapping[Key, Entry]) -> Reduction:
    how = optimizer._tracker.options
    if how.op == "adasum" or how.backward_passes_per_step != 1:
        raise ValueError(
            "set_optimizer: a store steps at every push, on a Sum or an Average. Wrap the "
            "optimizer without Adasum and backward_passes_per_step."
        )
    if how.master_weights and any(e.value.dtype in HALF_TYPES for e in entries.values()):
        raise ValueError(
            "set_optimizer: a store keeps the master weights itself. Create it without "
            "master_weights=False."
        )
    return how


class TorchOptimizer(Rule):
    """A `DistributedOptimizer` reduces all of its parameters at once, and keys arrive one by one.

    So it only says how to reduce, in `reduction`: the store does that, and takes plain steps.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        entries: Mapping[Key, Entry],
        rescale: float,
        clip: float | None,
    ) -> None:
        _check(optimizer, entries)
        if not isinstance(rescale, numbers.Real) or not math.isfinite(rescale):
            raise ValueError(f"set_optimizer: rescale_grad must be finite, not {rescale!r:.80}.")
        if clip is not None and not (isinstance(clip, numbers.Real) and clip > 0):
            raise ValueError(f"set_optimizer: clip_gradient must be above 0, not {clip!r:.80}.")
        self._optimizer: Any = optimizer
        self._scaling: Options = {"rescale_grad": rescale, "clip_gradient": clip}
        self._groups: dict[Tensor, int] = {}
        self.reduction: Reduction | None = None
        if isinstance(optimizer, Distributed):
            self.reduction = _reduction_of(optimizer, entries)

    def options(self, entry: Entry) -> Options:
        groups = self._optimizer.param_groups
        if entry.value not in self._groups:
            self._groups = {p: n for n, group in enumerate(groups) for p in group["params"]}
        if entry.value not in self._groups:
            raise ValueError(
                f"push: the optimizer does not have the key {entry.key!r}. Give it the key with "
                f"optimizer.add_param_group({{'params': store.parameters({entry.key!r})}})."
            )
        return _options_of(groups[self._groups[entry.value]]) | self._scaling

    def apply(self, updates: Sequence[Update]) -> None:
        optimizer = self._optimizer
        groups: list[dict[str, Any]] = []
        with contextlib.ExitStack() as stack:
            for update, before in zip(updates, [None, *updates], strict=False):
                stack.enter_context(self._with_gradient(update))
                if before is None or not _alike(before.options, update.options):
                    groups.append(update.options | {"params": []})
                groups[-1]["params"].append(update.entry.value)
            stack.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
            optimizer.param_groups = groups
            if isinstance(optimizer, Distributed):
                optimizer._opt_called = True  # Schedulers look for it.
                optimizer._update()
            else:
                optimizer.step()

    @contextlib.contextmanager
    def _with_gradient(self, update: Update) -> Iterator[None]:
        weight, gradient = update.entry.value, update.total
        values = gradient._values() if gradient.is_sparse else gradient
        if (rescale := update.options["rescale_grad"]) != 1:
            values.mul_(rescale)
        if (clip := update.options["clip_gradient"]) is not None:
            values.clamp_(-clip, clip)
        with contextlib.ExitStack() as stack:
            if isinstance(self._optimizer, optim.SparseAdam):
                gradient = gradient if gradient.is_sparse else gradient.to_sparse(1)
            elif gradient.is_sparse and isinstance(self._optimizer, _BY_ROWS):
                stack.enter_context(self._only_rows(weight, gradient._indices()[0]))
                gradient = values
            else:
                gradient = gradient.to_dense()
            stack.callback(setattr, weight, "grad", None)
            weight.grad = gradient
            yield

    @contextlib.contextmanager
    def _only_rows(self, weight: Tensor, rows: Tensor) -> Iterator[None]:
        """Let the optimizer see only `rows` of `weight` and of its state."""
        state, whole = self._optimizer.state[weight], weight.data
        wholes = {name: x for name, x in state.items() if isinstance(x, Tensor) and x.dim()}
        state.update({name: x[rows] for name, x in wholes.items()})
        weight.data = whole[rows]
        try:
            yield
        finally:
            weight.data = whole.index_copy_(0, rows, weight.data)
            for name, part in state.items():
                if isinstance(part, Tensor) and part.dim():
                    full = wholes[name] if name in wholes else part.new_zeros(whole.shape)
                    state[name] = full.index_copy_(0, rows, part)

    def _keys(self, entries: Mapping[Key, Entry]) -> list[list[Key]]:
        key_of: dict[Tensor, Key] = {entry.value: key for key, entry in entries.items()}
        return [[key_of[p] for p in group["params"]] for group in self._optimizer.param_groups]

    def state(self, what: str, entries: Mapping[Key, Entry], with_options: bool) -> Any:
        optimizer = self._optimizer
        groups = zip(self._keys(entries), optimizer.param_groups, strict=True)
        return {
            "optimizer": f"torch.optim.{type(optimizer).__name__}",
            "states": {k: own for k, e in entries.items() if (own := optimizer.state.get(e.value))},
            "groups": [(keys, _options_of(group)) for keys, group in groups if with_options],
            "shared": {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)},
            "extra": {k: v for k, v in optimizer.state_dict().items() if k not in _STANDARD},
        }

    def restore(self, what: str, entries: Mapping[Key, Entry], state: Any) -> None:
        optimizer, groups = self._optimizer, self._keys(entries)
        check_optimizer(what, state, f"torch.optim.{type(optimizer).__name__}")
        places = {key: place for place, key in enumerate(key for keys in groups for key in keys)}
        if unknown := [key for key in state["states"] if key not in places]:
            raise CheckpointError(
                f"{what} has state for key {unknown[0]!r}, and the optimizer has not."
            )
        whole = optimizer.state_dict() | state.get("extra", {})
        whole["state"] = {places[key]: dict(own) for key, own in state["states"].items()}
        whole["state"] |= state.get("shared", {})
        if state["groups"]:
            if [set(keys) for keys, _ in state["groups"]] != [set(keys) for keys in groups]:
                raise CheckpointError(f"{what} has other parameter groups than the optimizer.")
            for group, (_, options) in zip(whole["param_groups"], state["groups"], strict=True):
                group.update(options)
        optimizer.load_state_dict(whole)


def _options_of(group: Mapping[str, Any]) -> Options:
    return {
        name: value.clone() if isinstance(value, Tensor) else value
        for name, value in group.items()
        if name not in _NOT_OPTIONS
    }


def _alike(a: Options, b: Options) -> bool:
    return a.keys() == b.keys() and all(a[name] is b[name] for name in a)
