"""Each rank writes what it alone holds, and then rank 0 commits the manifest."""

import functools
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._training.locality import locality_of
from roundel.checkpoint import _format, _tree
from roundel.checkpoint._common import Optimizers, Session, listed, named_groups, stored_name
from roundel.checkpoint._format import CheckpointError, Json
from roundel.nn._sharded.layer import Shard, sharded_layers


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
        CheckpointError: On every rank, if one cannot write. The previous checkpoint stands.
    """
    optimizers = listed(model, optimizer)
    session = Session("save", path)
    folder, generation = session.on_rank_0(lambda: _prepare(session.path))
    file = folder / f"{generation}-{session.rank}.safetensors"
    try:
        shares = session.step(lambda: _Share(session.rank, file, model).write(optimizers, extra))
        content = session.on_rank_0(lambda: _join(folder, shares))
    except CheckpointError:
        file.unlink(missing_ok=True)
        raise
    session.on_rank_0(lambda: _commit(folder, generation, content, session.path))


def _prepare(path: Path) -> tuple[Path, str]:
    """A first save goes to a folder beside `path`, so that a `path` that exists can be loaded."""
    if path.exists() and not path.is_dir():
        raise CheckpointError("It is a file, and a checkpoint is a folder.")
    folder = path if path.exists() else path.with_name(f".{path.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    return folder, _format.new_generation()


def _commit(folder: Path, generation: str, content: Json, path: Path) -> None:
    _format.commit(folder, generation, content)
    if folder != path:
        folder.rename(path)
        _format.flush(path.parent)


class _Share:
    """One rank's file, and its part of the manifest."""

    def __init__(self, rank: int, file: Path, model: nn.Module) -> None:
        self._rank, self._file, self._model = rank, file, model
        self._keys: dict[Tensor, str] = {}  # Tied weights are stored once.
        self._taken: set[str] = set()
        self._tensors: dict[str, Tensor] = {}
        self._entries: Json = {}
        self._shards: dict[
            Tensor, tuple[Shard, bool]
        ] = {}  # And whether this rank writes the shard.
        for layer in sharded_layers(model):
            layout = layer._layout
            layout.require_current(layer._label)
            writes = layout.replicas is None or layout.replicas.rank() == 0
            self._shards |= {
                getattr(layer, n): (shard, writes) for n, shard in layer._shards().items()
            }

    def write(self, optimizers: list[Optimizer], extra: Any) -> Json:
        shared: Json = {"model": {}, "states": [{} for _ in optimizers]}
        local: Json = {"model": {}, "states": [{} for _ in optimizers]}
        for name, value in self._model.state_dict(keep_vars=True).items():
            is_local, tree = self._encode(value, f"model/{stored_name(name)}", value, [])
            (local if is_local else shared)["model"][stored_name(name)] = tree
        described = []
        for number, optimizer in enumerate(optimizers):
            groups: list[Json] = []
            saved = optimizer.state_dict()
            named = named_groups(self._model, optimizer)
            for parameters, group in zip(named, saved["param_groups"], strict=True):
                for (name, parameter), index in zip(
                    parameters.items(), group["params"], strict=True
                ):
                    if (state := saved["state"].get(index)) is not None:
                        path = f"optimizer {number}/{name}"
                        is_local, tree = self._encode(state, path, parameter, [*state.values()])
                        (local if is_local else shared)["states"][number][name] = tree
                options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
                tree = self._encode(options, f"optimizer {number}/group {len(groups)}", None, [])[1]
                groups.append({"parameters": list(parameters), "options": tree})
            described.append({"class": type(optimizer).__name__, "groups": groups})
        share: Json = {"local": local, "tensors": self._entries, "files": {}}
        if self._rank == 0:
            extra = self._encode(extra, "extra", None, [])[1]
            share |= {"shared": shared, "optimizers": described, "extra": extra}
        if self._tensors:
            share["files"][self._file.name] = _format.write_tensors(self._file, self._tensors)
        return share

    def _encode(self, value: Any, path: str, owner: Any, state: list[Any]) -> tuple[bool, Any]:
        """Whether `value`, which is `owner` or its state, is this rank's alone; and its tree."""
        shard, writes, is_local = None, self._rank == 0, False
        if isinstance(owner, Tensor) and owner in self._shards:
            shard, writes = self._shards[owner]
            # State of another shape, such as Adafactor's, cannot be cut again.
            is_local = any(
                isinstance(x, Tensor) and x.shape not in ((), owner.shape) for x in state
            )
        elif isinstance(owner, Tensor):
            is_local = locality_of(owner) is not None
        if is_local:
            shard, writes, path = None, True, f"rank {self._rank}/{path}"
        return is_local, _tree.encode(value, path, functools.partial(self._store, shard, writes))

    def _store(self, shard: Shard | None, writes: bool, key: str, tensor: Tensor) -> str:
        if tensor in self._keys:
            return self._keys[tensor]
        while key in self._taken:
            key += "'"
        self._keys[tensor] = key
        self._taken.add(key)
        if shard and not tensor.dim():  # A shard's step count is the same on every rank.
            shard, writes = None, self._rank == 0
        if writes:
            self._tensors[key] = tensor
            span = shard.span if shard else range(0)
            self._entries[key] = {
                "shape": shard.whole(tensor.shape) if shard else list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "dim": shard.dim if shard else None,
                "pieces": [[self._file.name, span.start, span.stop]],
            }
        return key


def _join(folder: Path, shares: list[Json]) -> Json:
    """The manifest's content, once rank 0 has seen that nothing is missing from it."""
    files = {name: entry for share in shares for name, entry in share["files"].items()}
    for name, entry in files.items():
        _format.check_size(folder, name, entry)
    tensors: dict[str, Json] = {}
    for share in shares:
        for key, entry in share["tensors"].items():
            first = tensors.setdefault(key, entry | {"pieces": []})
            if entry["shape"] == first["shape"]:
                first["pieces"] += entry["pieces"]
    for key, entry in tensors.items():
        if (dim := entry["dim"]) is not None:
            entry["pieces"].sort(key=lambda piece: piece[1:])
            _, starts, stops = zip(*entry["pieces"], strict=True)
            if [0, *stops] != [*starts, entry["shape"][dim]]:
                raise CheckpointError(
                    f'The ranks\' parts of "{key}" do not add up to its shape {entry["shape"]}. '
                    "Every rank must pass the same model and optimizers."
                )
    return shares[0] | {"files": files, "tensors": tensors, "local": [s["local"] for s in shares]}
