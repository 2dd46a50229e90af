"""Collects what one rank writes, and joins the ranks' parts of the manifest."""

import functools
import json
import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._errors import name_ranks
from roundel._training.checks.replicas import checksums, sample_stride
from roundel._training.diloco import replicas_of_job
from roundel._training.locality import locality_of
from roundel._training.updates import PER_RANK
from roundel.checkpoint import _boxes, _container, _names, _optimizers, _tree
from roundel.checkpoint._boxes import Box
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._format import Draft, Json
from roundel.checkpoint._session import some_of
from roundel.nn import _nested
from roundel.nn._sharded.layer import sharded_layers

VALUE_OF = "value of "  # Begins the entry of a parameter that an optimizer has and the model lacks.
_SAME_MODEL = "Every rank must pass the same model and optimizers."


def sample_sums(parameters: Mapping[str, Tensor]) -> dict[str, int | None]:
    """A checksum of a few elements of each, or None where ranks hold different ones."""
    samples = {
        name: p.detach().reshape(-1)[:: sample_stride(p.numel())]
        for name, p in parameters.items()
        if type(p) is nn.Parameter and locality_of(p) is None and not p.is_meta
    }
    return dict.fromkeys(parameters) | dict(zip(samples, checksums(samples.values()), strict=True))


def state_dicts_in(outline: _optimizers.Outline, number: int) -> dict[str, Json]:
    """The `state_dict()` of an optimizer and of those inside it, each with a label."""
    paths = dict.fromkeys([(), *outline.optimizers])
    found = (functools.reduce(operator.getitem, path, outline.rest) for path in paths)
    return {f"optimizer {number}.{i}": x for i, x in enumerate(found) if isinstance(x, dict)}


class Survey(NamedTuple):
    """Checksums of what is in one rank's `extra`, by which the ranks find what differs."""

    tensors: dict[str, int]
    per_rank: dict[str, int]


def survey(extra: Any, compare: bool) -> Survey:
    tensors: dict[str, Tensor] = {}
    own: dict[str, tuple[Any, dict[str, Tensor]]] = {}

    def store(found: dict[str, Tensor], path: str, tensor: Tensor) -> str:
        if _boxes.is_dtensor(tensor):
            raise CheckpointError(
                f'"{path}" is a DTensor outside the model and the optimizers. {_boxes.USE_DCP}'
            )
        found[key := _unused(path, found)] = tensor
        return f"{key} {tensor.shape} {tensor.dtype}"

    def store_own(path: str, value: Any) -> str:
        found: dict[str, Tensor] = {}
        own[_unused(path, own)] = _tree.encode(value, path, functools.partial(store, found)), found
        return path

    _tree.encode(extra, "extra", functools.partial(store, tensors), store_own)
    everything = [*tensors.values(), *(x for _, found in own.values() for x in found.values())]
    sums = iter(checksums(everything) if compare else [0] * len(everything))
    return Survey(
        {key: next(sums) for key in tensors},
        {
            label: zlib.crc32(json.dumps([tree, [next(sums) for _ in found]]).encode())
            for label, (tree, found) in own.items()
        },
    )


def _unused(key: str, taken: Any) -> str:
    while key in taken:
        key += "'"
    return key


class Share:
    """The tensors that one rank writes, and its part of the manifest."""

    def __init__(self, rank: int, size: int, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.stable: set[str] = set()
        """The keys of those that only an optimizer's step is expected to change."""
        self._rank, self._size, self._model = rank, size, model
        self._keys: dict[tuple[Tensor, bool], str] = {}  # Tied weights are stored once.
        self._taken: set[str] = set()
        self._part: Json = {"tensors": {}, "per_rank": {}}
        self._shards: dict[Tensor, Box] = {}
        # DiLoCo's replicas differ, so the first rank of each other one stores all of its own.
        self._leads_replica = False

    def collect(
        self, optimizers: list[Optimizer], extra: Any, surveys: list[Survey], trainable_only: bool
    ) -> Json:
        """Fill `tensors`, and return this rank's part of the manifest."""
        model = self._model
        self._leads_replica = self._rank in [ranks[0] for ranks in replicas_of_job(optimizers)[1:]]
        for layer in sharded_layers(model):
            layer._layout.require_current(layer._label)
            layer._check_shapes()
            writes = not (layer._layout.replicas and layer._layout.replicas.rank())
            for name, shard in layer._shards().items():
                parameter = getattr(layer, name)
                self._shards[parameter] = Box.of_shard(shard, parameter.shape, writes)
        shared: Json = {"model": {}, "states": [{} for _ in optimizers]}
        local: Json = {"model": {}, "states": [{} for _ in optimizers]}
        weights = model.state_dict(keep_vars=True)
        weights = {_names.stored_name(model, key): value for key, value in weights.items()}
        frozen = _frozen(weights) if trainable_only else {}
        for name in (name for name in weights if name not in frozen):
            self._add(shared["model"], local["model"], "model", name, weights[name], weights[name])
        stepped = _stepped(model, optimizers)
        self.stable = {key for (tensor, _), key in self._keys.items() if tensor in stepped}
        for number, optimizer in enumerate(optimizers):
            self._add_optimizer(
                shared["states"][number], local["states"][number], number, optimizer
            )
        classes = [{"class": type(optimizer).__name__} for optimizer in optimizers]
        named = _names.parameters(model)
        shapes = {name: p.shape for name, p in named.items() if locality_of(p) is None}
        layout = repr((sorted(shared["model"]), sorted(shapes.items()), classes))
        extra = self._add_extra(extra, surveys)
        self._part |= {"local": local, "checksum": zlib.crc32(layout.encode())}
        if self._leads_replica:
            self._part["replica"] = shared
        if self._rank:  # Of the shared entries, rank 0 lacks just those of sharded optimizers.
            states = zip(shared["states"], map(_optimizers.portions, optimizers), strict=True)
            return self._part | {
                "shared": {"states": [own if held else {} for own, held in states]}
            }
        versions = {
            _names.stored_name(model, key): module._version
            for key, module in model.named_modules(remove_duplicate=False)
            if not _names.wrapped_child(module)
        }
        self._part |= {"shared": shared, "optimizers": classes, "versions": versions}
        return self._part | {"extra": extra, "frozen": sample_sums(frozen)}

    def _add_optimizer(self, shared: Json, local: Json, number: int, optimizer: Optimizer) -> None:
        named, path = _names.parameters(self._model), f"optimizer {number}"
        outside = _optimizers.outside_model(optimizer, named)
        names = {parameter: name for name, parameter in reversed((named | outside).items())}
        outline, states = _optimizers.split(optimizer, names)
        portions, before = _optimizers.portions(optimizer), set(self.tensors)
        for parameter, state in states.items():
            portion = portions.get(parameter)
            self._add(shared, local, path, names[parameter], state, parameter, portion)
        self.stable |= self.tensors.keys() - before
        for name, parameter in outside.items():
            self._add(shared, local, path, VALUE_OF + name, parameter, parameter)
        for label, state_dict in state_dicts_in(outline, number).items():
            if PER_RANK in state_dict:
                self._add_own(label, state_dict.pop(PER_RANK))
        # Tensors that belong to no known parameter may have been computed from this rank's own.
        if any(map(locality_of, _optimizers.parameters(optimizer))) and any(
            tensor.numel() != 1 for _, tensor in _nested.tensors(outline.rest, "the optimizer")
        ):
            local[_optimizers.OUTLINE] = self._encode_own(outline, f"{path}/")
        else:
            shared[_optimizers.OUTLINE] = self._encode(outline, f"{path}/")

    def _add(
        self,
        shared: Json,
        local: Json,
        path: str,
        name: str,
        value: Any,
        owner: Any,
        portion: _optimizers.Portion | None = None,
    ) -> None:
        """Enter `value`, which is `owner` or its optimizer state, in `shared` or in `local`."""
        path, box, is_local = f"{path}/{name}", None, False
        if isinstance(owner, Tensor):
            box = self._shards.get(owner)
            is_local = not box and locality_of(owner) is not None
            if portion:
                box = (box or Box.all_of(owner.shape)).within(*portion)
        if box and (owner in self._shards or box.shape != box.whole):
            # State of another shape, such as Adafactor's, cannot be sharded again.
            is_local |= any(x.shape not in ((), box.shape) for x in _tensors_in(value))
        if is_local:
            local[name] = self._encode_own(value, path)
            return
        tree = self._encode(value, path, box)
        if not portion or (box and box.writes and not any(box.starts)):
            shared[name] = tree

    def _add_extra(self, extra: Any, surveys: list[Survey]) -> Any:
        if odd := {label for s in surveys for label in s.per_rank.keys() ^ surveys[0].per_rank}:
            raise CheckpointError(f"Only some ranks pass a PerRank as {some_of(odd)}. All must.")
        labels = iter(surveys[self._rank].per_rank)  # In the order in which they are met.

        def store_own(_: str, value: Any) -> str:
            label = next(labels)
            if self._rank == 0 or len({each.per_rank[label] for each in surveys}) > 1:
                self._add_own(label, value)
            return label

        return _tree.encode(extra, "extra", functools.partial(self._store, None, False), store_own)

    def _add_own(self, label: str, value: Any) -> None:
        self._part["per_rank"][label] = self._encode_own(value, f"{label}/{PER_RANK}")

    def _encode(self, value: Any, path: str, box: Box | None = None) -> Any:
        if self._leads_replica and not box:
            return self._encode_own(value, path)
        return _tree.encode(value, path, functools.partial(self._store, box, False))

    def _encode_own(self, value: Any, path: str) -> Any:
        path = f"rank {self._rank}/{path}"
        return _tree.encode(value, path, functools.partial(self._store, None, True))

    def _store(self, box: Box | None, own: bool, key: str, tensor: Tensor) -> str:
        """`box` is the part that this rank holds. Without one, rank 0 writes, or any its `own`."""
        # What rank 0 has stored whole for all ranks also serves as its own.
        identity = tensor, own and (self._rank > 0 or tensor in self._shards)
        if identity in self._keys:
            return self._keys[identity]
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CheckpointError(f'"{key}" has no values yet: it is lazy, or on the meta device.')
        self._keys[identity] = key = _unused(key, self._taken)
        self._taken.add(key)
        if _boxes.is_dtensor(tensor):
            box, tensor = _boxes.of_dtensor(tensor, self._size), tensor.detach().to_local()  # type: ignore[attr-defined]
        elif not box:
            box = Box.all_of(tensor.shape, own or self._rank == 0)
        elif tensor.shape != box.shape:  # Such as a step count, which every holder has.
            box = Box.all_of(tensor.shape, box.writes and not any(box.starts))
        if box.writes:
            stored = _container.dense(tensor)
            self.tensors[key] = torch.view_as_real(stored) if stored.is_complex() else stored
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._part["tensors"][key] = box, dtype
        return key


def _tensors_in(value: Any) -> Iterator[Tensor]:
    return (tensor for _, tensor in _nested.tensors(value, "state"))


def _frozen(weights: Json) -> dict[str, Tensor]:
    """The model's parameters that are not trained. Further modules are always saved whole."""
    return {
        name: value
        for name, value in weights.items()
        if isinstance(value, nn.Parameter)
        and not (value.requires_grad or name.startswith(_names.FURTHER))
    }


def _stepped(model: nn.Module, optimizers: list[Optimizer]) -> set[Tensor]:
    """The optimizers' parameters, but for embeddings that renormalize them in the forward pass."""
    parameters = {p for optimizer in optimizers for p in _optimizers.parameters(optimizer)}
    renormalized = (x for x in model.modules() if getattr(x, "max_norm", None) is not None)
    return parameters - {p for module in renormalized for p in module.parameters()}


def join(parts: list[Json], draft: Draft) -> Json:
    """The manifest's content but for its files, once rank 0 has seen that nothing is missing."""
    sums = [part.pop("checksum") for part in parts]
    if others := [rank for rank, checksum in enumerate(sums) if checksum != sums[0]]:
        raise CheckpointError(
            f"Names or shapes on {name_ranks(others)} are not rank 0's. {_SAME_MODEL}"
        )
    content: Json = parts[0] | {"local": [part["local"] for part in parts], "tensors": {}}
    content["replicas"] = [part["replica"] for part in parts if "replica" in part]
    boxes: dict[str, dict[tuple[range, ...], tuple[str, Box]]] = {}
    for rank, part in enumerate(parts):
        for key, (box, dtype) in part["tensors"].items():
            first = content["tensors"].setdefault(key, {"shape": box.whole, "dtype": dtype})
            if box.whole == first["shape"]:
                boxes.setdefault(key, {}).setdefault(box.spans, (draft.file_of(rank), box))
        for ours, theirs in zip(content["shared"]["states"], part["shared"]["states"], strict=True):
            ours.update(theirs | ours)
    for key, entry in content["tensors"].items():
        entry["boxes"] = [(file, box.starts) for file, box in boxes[key].values()]
        if not _boxes.add_up((box.shape for _, box in boxes[key].values()), entry["shape"]):
            raise CheckpointError(
                f'The ranks\' parts of "{key}" do not add up to its shape {entry["shape"]}. '
                f"{_SAME_MODEL}"
            )
    labels = {label for part in parts for label in part["per_rank"]}
    content["per_rank"] = {
        label: [part["per_rank"].get(label) for part in parts] for label in sorted(labels)
    }
    for label in labels:  # A value in `extra` that all ranks share is stored by rank 0 alone.
        if label.startswith("extra") and label not in parts[-1]["per_rank"]:
            del content["per_rank"][label][1:]
    return content
