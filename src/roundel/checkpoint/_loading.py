"""Every rank checks and reads all that it needs; only when all have does any change its model."""

import errno
import functools
import os
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._log import log
from roundel._training import master
from roundel.checkpoint import _format, _tree
from roundel.checkpoint._common import Optimizers, Session, listed, named_groups, stored_name
from roundel.checkpoint._format import CheckpointError, Json
from roundel.nn._sharded.layer import Shard, sharded_layers
from roundel.nn._sharded.layout import Layout


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore `model` and any optimizers from the folder `path`, and return the saved `extra`.

    Every rank must call this, and see that folder. The number of ranks need not be the one that
    saved, and `nn.Linear` may stand in the place of a sharded layer, or the reverse. A sharded
    layer that was cut for an earlier job is cut for this one. Nothing is unpickled.

    Raises:
        FileNotFoundError: If `path` does not exist.
        CheckpointError: If it is damaged, incomplete or does not fit. Nothing has changed then.
    """
    optimizers = listed(model, optimizer)
    session = Session("load", path)
    if not session.on_rank_0(session.path.exists):
        raise FileNotFoundError(errno.ENOENT, "There is no checkpoint", str(session.path))
    content = session.on_rank_0(lambda: _format.read_manifest(session.path))
    layouts = {x: Layout.of(x._layout.spread, x._label) for x in sharded_layers(model)}
    shards = {
        getattr(layer, name): shard
        for layer, layout in layouts.items()
        for name, shard in layer._shards(layout).items()
    }
    plan = _Plan(session, content, model, shards)
    session.step(plan.verify)
    session.step(lambda: plan.read(optimizers))
    for layer, layout in layouts.items():
        if layout.token != layer._layout.token:
            layer._reshard(layout)
    weights = model.state_dict()  # For its metadata, which tells modules their versions.
    weights.update(plan.weights)
    model.load_state_dict(weights)
    for target, state in zip(optimizers, plan.states, strict=True):
        target.load_state_dict(state)
    return plan.extra


class _Plan:
    """What one rank will load."""

    def __init__(
        self, session: Session, content: Json, model: nn.Module, shards: dict[Tensor, Shard]
    ) -> None:
        self._session, self._content, self._model, self._shards = session, content, model, shards
        self.weights: dict[str, Any] = {}
        self.states: list[dict[str, Any]] = []
        self.extra: Any = None

    def verify(self) -> None:
        """The ranks share the work, so that each file is read through once."""
        session = self._session
        for name, entry in list(self._content["files"].items())[session.rank :: session.size]:
            _format.check_size(session.path, name, entry)
            _format.check_contents(session.path, name, entry)

    def read(self, optimizers: list[Optimizer]) -> None:
        self._reader = _format.Reader(self._session.path, self._content)
        self._read_weights()
        saved = len(self._content["optimizers"])
        if optimizers and len(optimizers) != saved:
            raise CheckpointError(f"It holds {saved} optimizers, and {len(optimizers)} were given.")
        self.states = [self._read_state(*numbered) for numbered in enumerate(optimizers)]
        self.extra = _tree.decode(self._content["extra"], self._reader.read)

    def _sections(self, number: int | None) -> tuple[Json, Json]:
        """The shared and this rank's own entries, of the model or of an optimizer."""
        everyone = [self._content["shared"], *self._content["local"]]
        shared, *local = (x["model"] if number is None else x["states"][number] for x in everyone)
        if len(local) == self._session.size:
            return shared, local[self._session.rank]
        if names := {name for section in local for name in section}:
            raise CheckpointError(
                f"Each of {len(local)} ranks saved its own {'' if number is None else 'state of '}"
                f"{_some(names)}, which cannot be divided among {self._session.size}."
            )
        return shared, {}

    def _read_weights(self) -> None:
        shared, local = self._sections(None)
        current, trees = self._model.state_dict(keep_vars=True), shared | local
        _require_same("the model", set(map(stored_name, current)), trees)
        for name, value in current.items():
            tree, shard = trees[stored_name(name)], None
            if isinstance(value, Tensor) and not name.endswith("_extra_state"):
                if value.is_meta:
                    raise CheckpointError(f'"{name}" is on the meta device. Call to_empty() first.')
                shard, saved = (
                    self._shards.get(value),
                    self._reader.tensors[tree["tensor"]]["shape"],
                )
                if saved != (shape := shard.whole(value.shape) if shard else list(value.shape)):
                    raise CheckpointError(
                        f'"{name}" has the shape {tuple(saved)} in it, and {tuple(shape)} in the '
                        "model. Build the model with the sizes that it was saved with."
                    )
            self.weights[name] = _tree.decode(tree, functools.partial(self._fetch, value, shard))

    def _fetch(self, owner: Tensor, shard: Shard | None, key: str) -> Tensor:
        if not shard or not (shape := self._reader.tensors[key]["shape"]):
            return self._reader.read(key)
        if shape != shard.whole(owner.shape):
            if len(shard.span) == shard.length:
                return self._reader.read(key)
            raise CheckpointError(
                f'"{key}" has the shape {tuple(shape)}, which is not its parameter\'s, so it '
                "cannot be cut into shards. Load the model without the optimizer."
            )
        return self._reader.read(key, shard.dim, shard.span)

    def _read_state(self, number: int, optimizer: Optimizer) -> dict[str, Any]:
        saved, named = self._content["optimizers"][number], named_groups(self._model, optimizer)
        theirs = f"{saved['class']} with {len(saved['groups'])} parameter groups"
        if theirs != (ours := f"{type(optimizer).__name__} with {len(named)} parameter groups"):
            raise CheckpointError(f"Its optimizer is {theirs}, and the one given is {ours}.")
        shared, local = self._sections(number)
        states: dict[int, Any] = {}
        groups, count = [], 0
        for position, (parameters, group) in enumerate(zip(named, saved["groups"], strict=True)):
            _require_same(f"group {position} of the optimizer", parameters, group["parameters"])
            for index, (name, parameter) in enumerate(parameters.items(), count):
                if name in local:
                    states[index] = _tree.decode(local[name], self._reader.read)
                elif name in shared:
                    fetch = functools.partial(self._fetch, parameter, self._shards.get(parameter))
                    states[index] = _tree.decode(shared[name], fetch)
            options = _tree.decode(group["options"], self._reader.read)
            groups.append(
                options | {"params": list(range(count, count := count + len(parameters)))}
            )
        if not getattr(optimizer, "_masters", None):
            dropped = [state.pop(master.KEY) for state in states.values() if master.KEY in state]
            if dropped and self._session.rank == 0:
                log.warning(
                    "The checkpoint %s has master weights, and the optimizer keeps none. To "
                    "restore them, wrap it with master_weights=True before loading.",
                    self._session.path,
                )
        return {"state": states, "param_groups": groups}


def _some(names: Collection[str]) -> str:
    first = ", ".join(f'"{name}"' for name in sorted(names)[:5])
    return first if len(names) <= 5 else f"{first} and {len(names) - 5} more"


def _require_same(what: str, ours: Collection[str], saved: Collection[str]) -> None:
    faults = []
    if absent := set(ours) - set(saved):
        faults.append(f"It lacks {_some(absent)}, which {what} has.")
    if surplus := set(saved) - set(ours):
        faults.append(f"It has {_some(surplus)}, which {what} lacks.")
    if faults:
        raise CheckpointError(" ".join(faults))
