"""Each rank collects and writes what it alone holds, and then rank 0 commits the manifest."""

import contextlib
import functools
import os
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._errors import name_ranks
from roundel._training.locality import locality_of
from roundel._training.optimizer import check_before_saving
from roundel.checkpoint import _names, _optimizers, _tree
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._format import Draft, Json
from roundel.checkpoint._session import Optimizers, Session, listed
from roundel.nn import _nested
from roundel.nn._sharded.layer import Shard, sharded_layers


@torch.inference_mode(False)
def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> None:
    """Write `model`, one or more optimizers and rank 0's `extra` to the folder `path`.

    Every rank must call this, and see that folder. A checkpoint that is there stays whole until
    the new one is, even if the job is killed. `extra` is for such things as the epoch and a
    scheduler's `state_dict()`: tensors, numbers and strings, in lists, tuples and dicts.

    Raises:
        CheckpointError: On every rank, if one cannot write, if another job is saving to `path`,
            or if the result could not be loaded. The previous checkpoint stands.
        MismatchError: On every rank, if weights that should be equal on all ranks are not.
    """
    optimizers = listed(model, optimizer)
    session = Session("save", path)
    check_before_saving(model, optimizers)
    share = _Share(session.rank, model)
    session.step(lambda: share.collect(optimizers, extra))
    _write(session, share)


def _write(session: Session, share: "_Share") -> None:
    """Everything that touches the disk. It needs neither the model nor the optimizers."""
    with contextlib.ExitStack() as stack:
        draft = session.on_rank_0(lambda: stack.enter_context(Draft(session.path).begun()))
        stack.push(lambda kind, *_: draft.discard() if kind else None)
        try:
            parts = session.step(lambda: share.write(draft))
            session.on_rank_0(lambda: draft.commit(_join(parts)))
        except CheckpointError:
            session.on_rank_0(draft.check_not_deleted)
            raise


class _Share:
    """The tensors that one rank writes, and its part of the manifest."""

    def __init__(self, rank: int, model: nn.Module) -> None:
        self._rank, self._model = rank, model
        self._keys: dict[Tensor, str] = {}  # Tied weights are stored once.
        self._taken: set[str] = set()
        self._tensors: dict[str, Tensor] = {}
        self._part: Json = {"tensors": {}}
        self._shards: dict[Tensor, Shard] = {}
        self._written_by_replica: set[Tensor] = set()

    def collect(self, optimizers: list[Optimizer], extra: Any) -> None:
        model = self._model
        for layer in sharded_layers(model):
            layer._layout.require_current(layer._label)
            layer._check_shapes()
            shards = {getattr(layer, name): shard for name, shard in layer._shards().items()}
            self._shards |= shards
            if (replicas := layer._layout.replicas) and replicas.rank():
                self._written_by_replica.update(shards)
        shared: Json = {"model": {}, "states": [{} for _ in optimizers]}
        local: Json = {"model": {}, "states": [{} for _ in optimizers]}
        for key, value in model.state_dict(keep_vars=True).items():
            name = _names.stored_name(model, key)
            is_local = self._is_local(value, value)
            tree = self._encode(value, f"model/{name}", value, is_local)
            (local if is_local else shared)["model"][name] = tree
        for number, optimizer in enumerate(optimizers):
            for name, state, owner, is_local in self._entries_of(optimizer):
                tree = self._encode(state, f"optimizer {number}/{name}", owner, is_local)
                (local if is_local else shared)["states"][number][name] = tree
        classes = [{"class": type(optimizer).__name__} for optimizer in optimizers]
        named = _names.parameters(model)
        shapes = {name: p.shape for name, p in named.items() if locality_of(p) is None}
        layout = repr((sorted(shared["model"]), sorted(shapes.items()), classes))
        self._part |= {"local": local, "checksum": zlib.crc32(layout.encode())}
        if self._rank == 0:
            versions = {
                _names.stored_name(model, key): module._version
                for key, module in model.named_modules(remove_duplicate=False)
                if not _names.wrapped_child(module)
            }
            self._part |= {"shared": shared, "optimizers": classes, "versions": versions}
            self._part["extra"] = self._encode(extra, "extra", None, False)

    def _entries_of(self, optimizer: Optimizer) -> list[tuple[str, Any, Tensor | None, bool]]:
        """Each entry's name, its value, its parameter, and whether it is this rank's alone."""
        named = _names.parameters(self._model)
        outside = _optimizers.outside_model(optimizer, named)
        names = {parameter: name for name, parameter in reversed((named | outside).items())}
        outline, states = _optimizers.split(optimizer, names)
        for parameter in outside.values():
            states[parameter][_optimizers.VALUE] = parameter
        # Tensors that belong to no known parameter may have been computed from this rank's own.
        is_local = any(map(locality_of, _optimizers.parameters(optimizer))) and any(
            tensor.numel() != 1 for _, tensor in _nested.tensors(outline.rest, "the optimizer")
        )
        entries = [(names[p], state, p, self._is_local(p, state)) for p, state in states.items()]
        return [*entries, (_optimizers.OUTLINE, outline, None, is_local)]

    def _is_local(self, owner: Any, value: Any) -> bool:
        """Whether `value`, which is `owner` or its optimizer state, is this rank's alone."""
        if not isinstance(owner, Tensor):
            return False
        if owner not in self._shards:
            return locality_of(owner) is not None
        # State of another shape, such as Adafactor's, cannot be sharded again.
        return any(x.shape not in ((), owner.shape) for _, x in _nested.tensors(value, "state"))

    def _encode(self, value: Any, path: str, owner: Any, is_local: bool) -> Any:
        shard, writes = None, self._rank == 0
        if is_local:
            writes, path = True, f"rank {self._rank}/{path}"
        elif isinstance(owner, Tensor) and owner in self._shards:
            shard, writes = self._shards[owner], owner not in self._written_by_replica
        return _tree.encode(value, path, functools.partial(self._store, shard, writes))

    def _store(self, shard: Shard | None, writes: bool, key: str, tensor: Tensor) -> str:
        if tensor in self._keys:
            return self._keys[tensor]
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CheckpointError(f'"{key}" has no values yet: it is lazy, or on the meta device.')
        while key in self._taken:
            key += "'"
        self._keys[tensor] = key
        self._taken.add(key)
        if shard and not tensor.dim():  # A shard's step count is the same on every rank.
            shard, writes = None, self._rank == 0
        if writes:
            self._tensors[key] = tensor
            self._part["tensors"][key] = {
                "shape": shard.whole(tensor.shape) if shard else list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "dim": shard.dim if shard else None,
                "span": (shard.span.start, shard.span.stop) if shard else (0, 0),
            }
        return key

    def write(self, draft: Draft) -> Json:
        files = draft.write(self._rank, self._tensors) if self._tensors else {}
        return self._part | {"files": files}


def _join(parts: list[Json]) -> Json:
    """The manifest's content, once rank 0 has seen that nothing is missing from it."""
    advice = "Every rank must pass the same model and optimizers."
    checksums = [part.pop("checksum") for part in parts]
    if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise CheckpointError(f"Names or shapes on {name_ranks(others)} are not rank 0's. {advice}")
    tensors: dict[str, Json] = {}
    for part in parts:
        for key, entry in part["tensors"].items():
            piece = [*part["files"], *entry.pop("span")]
            first = tensors.setdefault(key, entry | {"pieces": []})
            if entry["shape"] == first["shape"]:
                first["pieces"].append(piece)
    for key, entry in tensors.items():
        if (dim := entry["dim"]) is not None:
            entry["pieces"].sort(key=lambda piece: piece[1:])
            _, starts, stops = zip(*entry["pieces"], strict=True)
            if [0, *stops] != [*starts, entry["shape"][dim]]:
                raise CheckpointError(
                    f'The ranks\' parts of "{key}" do not add up to its shape {entry["shape"]}. '
                    f"{advice}"
                )
    files = {name: entry for part in parts for name, entry in part["files"].items()}
    return parts[0] | {"files": files, "tensors": tensors, "local": [p["local"] for p in parts]}
