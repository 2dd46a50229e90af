"""Every rank checks and reads all that it needs; only when all have does any change its model."""

import errno
import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._log import log
from roundel._training import updates
from roundel._training.diloco import replicas_of_job
from roundel._training.optimizer_state import with_inner
from roundel.checkpoint import _boxes, _format, _names, _optimizers, _tree
from roundel.checkpoint._boxes import Box
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._format import Json, Reader
from roundel.checkpoint._optimizers import OUTLINE, Portion
from roundel.checkpoint._session import Optimizers, Session, differences, listed, some_of
from roundel.checkpoint._share import VALUE_OF, sample_sums, state_dicts_in
from roundel.checkpoint._tree import PerRank
from roundel.nn import _nested
from roundel.nn._sharded.layer import ShardedLayer, sharded_layers
from roundel.nn._sharded.layout import Layout

SAVED_RANKS = "saved_ranks"  # Beside `PER_RANK`, an optimizer is given the values of all ranks.


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore `model` and any optimizers from the folder `path`, and return the saved `extra`.

    Every rank must call this, and see that folder. The number of ranks need not be the one that
    saved, and `nn.Linear` may stand in the place of a sharded layer, or the reverse. A layer that
    was sharded for an earlier job is sharded for this one. Nothing is unpickled.

    Raises:
        FileNotFoundError: If `path` does not exist.
        CheckpointError: If it is damaged, incomplete or does not fit, or if a save in the
            background has failed. Nothing has changed then.
    """
    optimizers = listed(model, optimizer)
    plan = prepare(Session("load", path), model, optimizers)
    plan.apply()
    return plan.extra


@torch.inference_mode(False)
@torch.no_grad()
def prepare(session: Session, model: nn.Module, optimizers: list[Optimizer]) -> "Plan":
    """Check and read a checkpoint, and change nothing yet."""
    if not session.on_rank_0(session.path.exists):
        raise FileNotFoundError(errno.ENOENT, "There is no checkpoint", str(session.path))
    reader = _open(session)
    session.step(reader.verify)
    plan = Plan(session, reader, model, optimizers)
    session.step(plan.read)
    return plan


def _open(session: Session) -> Reader:
    """All ranks open one checkpoint. They start again if another job replaces it meanwhile."""
    read_manifest = functools.partial(_format.read_manifest, session.path)
    content = session.on_rank_0(read_manifest)
    while True:
        reader = Reader(session.path, content)
        try:
            session.step(functools.partial(reader.open, session.rank, session.size))
            return reader
        except CheckpointError:
            content = session.on_rank_0(read_manifest)
            if content["files"] == reader.content["files"]:
                raise


def _has_load_hook(module: nn.Module) -> bool:
    """Whether `module` may accept other names or shapes than those of its `state_dict()`."""
    strict = [x._load_from_state_dict for x in (nn.Module, nn.BatchNorm1d, ShardedLayer)]
    hooks = len(module._load_state_dict_pre_hooks) + len(module._load_state_dict_post_hooks)
    # Lazy modules and activation-checkpoint wrappers have one hook of PyTorch's own.
    hooks -= "_load_hook" in vars(module) or _names.RECOMPUTED in module._modules
    return hooks > 0 or type(module)._load_from_state_dict not in strict


def _copy_on_cpu(tensor: Tensor) -> Tensor:
    return tensor if is_lazy(tensor) else tensor.to("cpu", copy=True)


class _SavedRanks(Sequence[Any]):
    """The value of each rank that saved. It is read when it is asked for."""

    def __init__(self, reader: Reader, trees: list[Any]) -> None:
        self._reader, self._trees = reader, trees

    def __len__(self) -> int:
        return len(self._trees)

    def __getitem__(self, rank: Any) -> Any:
        return _tree.decode(self._trees[rank], self._reader.read)

    def __deepcopy__(self, memo: Any) -> "_SavedRanks":
        return self  # Some optimizers copy the state that they load.


class Plan:
    """What one rank will load."""

    def __init__(
        self, session: Session, reader: Reader, model: nn.Module, optimizers: list[Optimizer]
    ) -> None:
        self._session, self._reader, self._content = session, reader, reader.content
        self._model, self._optimizers = model, optimizers
        self._layouts = {x: Layout.of(x._layout.spread, x._label) for x in sharded_layers(model)}
        self._shards = {
            getattr(layer, name): shard
            for layer, layout in self._layouts.items()
            for name, shard in layer._shards(layout).items()
        }
        self._old_layouts = {layer: layer._layout for layer in self._layouts}
        self._weights: Json = {}
        self._states: list[Json] = []
        self.extra: Any = None
        self._unknown: dict[str, str] = {}  # Saved names that the model lacks, with their keys.
        self._renamed: dict[str, str] = {}  # The stored names for those of version 1.
        self._values: dict[Tensor, Tensor] = {}  # For parameters that only an optimizer has.
        self._backup: Json | None = None  # The old weights, if a load hook may yet refuse the new.

    def read(self) -> None:
        for layer in self._layouts:
            layer._check_shapes()
        self._weights = self._read_weights()
        saved, given = len(self._content["optimizers"]), len(self._optimizers)
        if given and given != saved:
            raise CheckpointError(f"It holds {saved} optimizers, and {given} were given.")
        if not self._unknown:
            self._states = [self._read_state(*each, {}) for each in enumerate(self._optimizers)]
        self.extra = _tree.decode(self._content["extra"], self._reader.read, self._own_value)

    def _own_value(self, label: str) -> Any:
        saved = _SavedRanks(self._reader, self._content["per_rank"][label])
        if len(saved) == 1:
            return saved[0]
        return saved[self._session.rank] if len(saved) == self._session.size else PerRank(saved)

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(self) -> None:
        try:
            self._session.step(self._apply_to_model)
        except CheckpointError:
            self._undo()
            raise
        self._session.step(self._apply_to_optimizers)

    def _apply_to_model(self) -> None:
        self._load_weights(self._layouts, self._weights, self._content.get("versions", {}))
        if self._unknown and self._optimizers:  # Only now is it known what load hooks renamed.
            saved = {name: self._weights[key] for name, key in self._unknown.items()}
            old = _names.find_by_value(self._model, saved)
            self._states = [self._read_state(*each, old) for each in enumerate(self._optimizers)]

    def _undo(self) -> None:
        if self._backup is not None:
            self._load_weights(self._old_layouts, self._backup, {})

    def _load_weights(
        self, layouts: dict[ShardedLayer, Layout], weights: Json, versions: Json
    ) -> None:
        model = self._model
        for layer, layout in layouts.items():
            if layout.token != layer._layout.token:
                layer._reshard(layout)
        state: Any = model.state_dict()  # For its metadata, which tells modules what was saved.
        state.clear()
        state.update(weights)
        for key, metadata in getattr(state, "_metadata", {}).items():
            if version := versions.get(_names.stored_name(model, key)):
                metadata["version"] = version
        # A model that was built in inference mode can be written to only in that mode.
        tensors = [x for x in (*model.parameters(), *model.buffers()) if not is_lazy(x)]
        with torch.inference_mode(any(x.is_inference() for x in tensors)), torch.no_grad():
            model.load_state_dict(state)

    def _apply_to_optimizers(self) -> None:
        for parameter, value in self._values.items():
            parameter.copy_(value)
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            optimizer.load_state_dict(state)

    def _sections(self, number: int | None) -> tuple[Json, Json]:
        """The shared and this rank's own entries, of the model or of an optimizer."""
        saved = [self._content["shared"], *self._content.get("replicas", ())]
        replicas = enumerate(replicas_of_job(self._optimizers))
        own = next((index for index, ranks in replicas if self._session.rank in ranks), 0)
        everyone = [saved[0], saved[own % len(saved)], *self._content["local"]]
        shared, replica, *local = (
            x["model"] if number is None else x["states"][number] for x in everyone
        )
        shared = shared | replica  # DiLoCo's saved replicas are dealt out in turn.
        if len(local) == self._session.size:
            return shared, local[self._session.rank]
        if names := {name or "the optimizer" for section in local for name in section}:
            raise CheckpointError(
                f"Each of {len(local)} ranks saved its own {'' if number is None else 'state of '}"
                f"{some_of(names)}, which cannot be divided among {self._session.size}."
            )
        return shared, {}

    def _read_weights(self) -> Json:
        model, (shared, local) = self._model, self._sections(None)
        current = model.state_dict(keep_vars=True)
        keys = {_names.stored_name(model, key): key for key in current}
        if self._content["version"] == 1:
            self._renamed = _names.from_version_1(model, shared | local, current)
        trees = {self._renamed.get(name, name): tree for name, tree in (shared | local).items()}
        further = {name.partition(".")[0] for name in keys}
        for name in [n for n in trees if n.startswith(_names.FURTHER)]:
            if name.partition(".")[0] not in further:  # A `Checkpointer` saved it beside the model.
                del trees[name]
        weights = self._keep_frozen(keys, current)
        faults = {n: self._fault(n, current[k], trees[n]) for n, k in keys.items() if n in trees}
        misfits = (keys.keys() ^ trees.keys()) | {name for name in faults if faults[name]}
        # Whether a load hook mends a misfit is known only after it has run.
        modules = model.named_modules(remove_duplicate=False)
        hooked = [_names.stored_name(model, key) for key, x in modules if _has_load_hook(x)]
        prefixes = tuple(name and f"{name}." for name in hooked)
        if certain := {name for name in misfits if not name.startswith(prefixes)}:
            fault = differences("the model", certain & keys.keys(), certain & trees.keys())
            raise CheckpointError(fault or next(faults[n] for n in keys if n in certain))
        if misfits:
            self._backup = _nested.replace(model.state_dict(), _copy_on_cpu, "the model")
        self._unknown = {n: _names.state_dict_key(model, n) for n in trees if n not in keys}
        for name, tree in trees.items():
            key = keys.get(name) or self._unknown[name]
            weights[key] = self._decode(tree, None if name in misfits else current[key])
        return weights

    def _keep_frozen(self, keys: dict[str, str], current: Json) -> Json:
        """The model's own values for what `trainable_only` left out. Those leave `keys`."""
        saved = self._content.get("frozen", {})
        frozen = {name: keys.pop(name) for name in saved if name in keys}
        ours = sample_sums({name: current[key] for name, key in frozen.items()})
        changed = [n for n in frozen if None not in (ours[n], saved[n]) and ours[n] != saved[n]]
        if changed and self._session.rank == 0:
            log.warning(
                "The checkpoint %s holds only trainable weights, and was trained with other values "
                "of the frozen %s than this model has. Load the same pretrained weights first.",
                self._session.path,
                some_of(changed),
            )
        return {key: current[key] for key in frozen.values()}

    def _fault(self, name: str, value: Any, tree: Any) -> str | None:
        """Why the saved `tree` does not fit the model's `value`."""
        if not isinstance(value, Tensor) or name.endswith("_extra_state"):
            return None
        if value.is_meta:
            raise CheckpointError(f'"{name}" is on the meta device. Call to_empty() first.')
        if is_lazy(value):
            return None
        dense = tree["sparse"][0] if "sparse" in tree else tree
        saved = self._reader.tensors[dense["tensor"]]["shape"]
        shape = self._shards[value].whole(value.shape) if value in self._shards else value.shape
        if saved == list(shape):
            return None
        return (
            f'"{name}" has the shape {tuple(saved)} in it, and {tuple(shape)} in the model. '
            "Build the model with the sizes that it was saved with."
        )

    def _decode(self, tree: Any, owner: Any = None, portion: Portion | None = None) -> Any:
        """If this rank holds a part of `owner` or of its state, tensors are read as that part."""
        if not isinstance(owner, Tensor) or is_lazy(owner):
            return _tree.decode(tree, self._reader.read)
        box, distributed = Box.all_of(owner.shape), _boxes.is_dtensor(owner)
        if distributed:
            box = _boxes.of_dtensor(owner, self._session.size)
        elif owner in self._shards:
            box = Box.of_shard(self._shards[owner], owner.shape)
        box = box.within(*portion) if portion else box

        def fetch(key: str) -> Tensor:
            shape = tuple(self._reader.tensors[key]["shape"])
            if shape == box.whole:
                part = self._reader.read(key, box)
                return _boxes.as_dtensor(part, owner) if distributed else part
            if shape and box.shape != box.whole:
                raise CheckpointError(
                    f'"{key}" has the shape {shape}, which is not its parameter\'s, so it cannot '
                    "be sharded. Load the model without the optimizer."
                )
            return self._reader.read(key)

        return _tree.decode(tree, fetch)

    def _read_state(self, number: int, optimizer: Optimizer, old_names: Json) -> Any:
        saved, ours = self._content["optimizers"][number], type(optimizer).__name__
        if saved["class"] != ours:
            raise CheckpointError(
                f"Its optimizer is {saved['class']}, and the one given is {ours}."
            )
        named = old_names | _names.parameters(self._model)
        named |= _optimizers.outside_model(optimizer, named)
        shared, local = self._sections(number)
        entries = {name: self._decode(tree) for name, tree in local.items()}
        portions = _optimizers.portions(optimizer)
        for name in shared.keys() - local.keys():
            owner = named.get(self._stored_name(name).removeprefix(VALUE_OF))
            portion = None if owner is None or name.startswith(VALUE_OF) else portions.get(owner)
            if not portion or portion.rows is None or portion.rows:
                entries[name] = self._decode(shared[name], owner, portion)
        if self._content["version"] == 1:
            entries = self._from_version_1(entries, saved["groups"])
        outline = _optimizers.Outline(*entries.pop(OUTLINE))
        states = {named[name]: state for name, state in entries.items() if name in named}
        self._values |= {
            p: entries[key] for n, p in named.items() if (key := VALUE_OF + n) in entries
        }
        policies = [getattr(x, "_policy", None) for x in with_inner(optimizer)]
        if not any(policy and policy.keeps_masters for policy in policies):
            items = [x for state in states.values() for x in state.values() if isinstance(x, dict)]
            dropped = [item.pop(updates.KEY) for item in items if updates.KEY in item]
            if dropped and self._session.rank == 0:
                log.warning(
                    "The checkpoint %s has master weights, and the optimizer keeps none. To "
                    "restore them, wrap it with master_weights=True before loading.",
                    self._session.path,
                )
        state = _optimizers.join(optimizer, outline, states, named)
        for label, state_dict in state_dicts_in(outline, number).items():
            if trees := self._content.get("per_rank", {}).get(label):
                state_dict[SAVED_RANKS] = everyone = _SavedRanks(self._reader, trees)
                if len(trees) == self._session.size and trees[self._session.rank] is not None:
                    state_dict[updates.PER_RANK] = everyone[self._session.rank]
        return state

    def _stored_name(self, name: str) -> str:
        """Version 1 has the activation-checkpoint wrapper in an optimizer's names only."""
        return self._renamed.get(_names.stored_name(None, name), name)

    def _from_version_1(self, states: Json, groups: list[Json]) -> Json:
        groups = [
            self._decode(group["options"])
            | {"params": [*map(self._stored_name, group["parameters"])]}
            for group in groups
        ]
        outline = {"state": {}, "param_groups": groups}, [()], [(("state",), (), False)]
        entries: Json = {self._stored_name(name): {0: state} for name, state in states.items()}
        return entries | {OUTLINE: outline}
