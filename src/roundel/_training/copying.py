"""Copies one rank's weights, or any value with tensors in it, to the others."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._collectives import staging, start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._errors import MismatchError, RoundelError
from roundel._training import registry
from roundel._training.checks.replicas import checksums
from roundel._training.locality import localities_by_address, locality_of, replicas_of
from roundel._training.parameters import Named, name_parameters


def _named(source: Any) -> Named:
    if isinstance(source, nn.Module):
        return [*source.named_parameters(), *source.named_buffers()]
    if isinstance(source, Mapping):  # A state_dict() may hold other things too.
        named = [(str(key), value) for key, value in source.items() if isinstance(value, Tensor)]
        if named or not source:
            return sorted(named, key=lambda pair: pair[0])
    elif isinstance(source, Iterable) and not isinstance(source, Tensor | str):
        pairs = [x if isinstance(x, tuple | list) else (None, x) for x in source]
        if all(len(pair) == 2 and isinstance(pair[1], Tensor) for pair in pairs):
            return [(str(name or f"tensor {i}"), t) for i, (name, t) in enumerate(pairs)]
    raise ValueError(
        "broadcast_parameters takes a module, a state_dict(), or an iterable of tensors or of "
        f"(name, tensor) pairs, not {source!r:.80}."
    )


def weights_of(optimizer: Optimizer, known: Named, model: nn.Module | None) -> Named:
    """The model's parameters and buffers, and any other parameters of the optimizer."""
    named = [] if model is None else _named(model)
    names = name_parameters(optimizer, known)
    others = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    for _, tensor in named:
        others.pop(id(tensor), None)
    return [*named, *((names[key], p) for key, p in others.items())]


def root_of(replicas: ProcessSet, root: int = 0) -> int:
    """`root`, or else the first of `replicas`."""
    ranks = replicas.ranks or [root]
    return root if root in ranks else ranks[0]


def _broadcast(
    tensors: list[Tensor], root: int, name: str, replicas: ProcessSet, labels: Iterable[str] = ()
) -> None:
    start.broadcast(
        tensors,
        root,
        name=name,
        process_set=replicas,
        in_place=True,
        labels=tuple(labels),
        blocking=True,
    ).wait()


def _broadcast_by_name(named: Named, root: int, replicas: ProcessSet) -> None:
    names = tuple(name for name, _ in named)
    try:
        _broadcast([tensor.data for _, tensor in named], root, "parameters", replicas, names)
    except MismatchError:
        orders = gather_objects(names, "parameters", replicas, skip_joined=True).values()
        if len(set(orders)) == 1 or len({tuple(sorted(order)) for order in orders}) > 1:
            raise
        _broadcast_by_name(sorted(named, key=lambda pair: pair[0]), root, replicas)


def copy_tensors(
    named: Named, root: int, process_set: ProcessSet, *, aliases: bool = False
) -> set[str]:
    """Broadcast each tensor among its replicas, from `root` or else from the first of them.

    Returns the names of the dense tensors that have changed. Autograd hears of those alone, so a
    copy that changes nothing may come between a forward and a backward pass.
    """
    marked, changed = localities_by_address(), set()
    shares: dict[ProcessSet, list[tuple[str, Tensor]]] = {process_set: []}
    for name, tensor in named:
        if is_lazy(tensor):
            raise ValueError(
                f'"{name}" belongs to a lazy module and has no values yet. '
                "Run the model on one batch first."
            )
        if tensor.layout == torch.strided:
            staging.as_tensor(tensor, "broadcast")  # It refuses what has no checksum either.
        locality = locality_of(tensor)
        if locality is None and marked and tensor.layout == torch.strided:
            locality = marked.get(tensor.data_ptr())
        if replicas := replicas_of(locality, process_set):
            shares.setdefault(replicas, []).append((name, tensor))
    for replicas, pairs in shares.items():
        dense = [(name, tensor) for name, tensor in pairs if tensor.layout == torch.strided]
        source, before = root_of(replicas, root), checksums(tensor for _, tensor in dense)
        _broadcast_by_name(dense, source, replicas)
        after = checksums(tensor for _, tensor in dense)
        for (name, tensor), old, new in zip(dense, before, after, strict=True):
            if old != new:
                changed.add(name)
                torch.autograd.graph.increment_version(tensor)
        sparse = [(name, tensor) for name, tensor in pairs if tensor.layout != torch.strided]
        if sparse := sorted(sparse, key=lambda pair: pair[0]):
            own = [tensor.detach().cpu() for _, tensor in sparse]
            values = share(own, source, "parameters", replicas)
            for pair, value in zip(sparse, values, strict=True) if values is not own else ():
                _assign_sparse(*pair, value, aliases)
    return changed


@torch.no_grad()
def _assign_sparse(name: str, tensor: Tensor, value: Tensor, alias: bool) -> None:
    if not tensor.is_sparse:
        tensor.copy_(value)
    elif tensor._nnz() == value._nnz() and tensor.is_coalesced() == value.is_coalesced():
        tensor._indices().copy_(value._indices())
        tensor._values().copy_(value._values())
    elif alias:  # New storage would not reach the tensor that it stands for.
        raise ValueError(
            f'broadcast_parameters: the sparse tensor "{name}" has another pattern on the root, '
            "which cannot be written through a state_dict(). Pass the module itself."
        )
    else:
        tensor.copy_(value)


def broadcast_parameters(
    parameters: nn.Module | Mapping[str, Any] | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    root_rank: int = 0,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give every rank the root's values, in place. All ranks of `process_set` must call this.

    Shards and rank-local tensors are left alone.

    Args:
        parameters: A module, which stands for its parameters and buffers, frozen ones too; a
            `state_dict()`; or an iterable of tensors or of (name, tensor) pairs.
        root_rank: The rank whose values are copied.

    Raises:
        MismatchError: On every rank, if their names, shapes or dtypes differ.
    """
    named = _named(parameters)
    engine = process_set._require("broadcast_parameters")
    root = start.check_root("broadcast_parameters", root_rank, engine)
    copy_tensors(named, root, process_set, aliases=isinstance(parameters, Mapping))
    registry.members()  # If the job is a new one, they must be ready for the next backward pass.


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles all but the dense tensors, which travel better on their own."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None


class _Unpacker(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]


@torch.inference_mode(False)
def share(value: Any, root: int, name: str, replicas: ProcessSet) -> Any:
    """The root's `value`, whose CUDA tensors arrive on this rank's current device."""
    engine = replicas._require(name)
    sending = engine.ranks[engine.position] == root
    tensors: list[Tensor] = []
    outline: Any = None
    if sending:
        try:
            (packer := _Packer(file := io.BytesIO())).dump(value)
            tensors = [tensor for _, tensor in packer.tensors.values()]
            strides = [torch.empty_like(t, device="meta").stride() for t in tensors]
            forms = [
                (t.shape, s, t.dtype, t.device.type) for t, s in zip(tensors, strides, strict=True)
            ]
            outline = file.getvalue(), forms
        except Exception as error:  # The others are waiting, so they must hear of it.
            outline = repr(error)
    outline = gather_objects(outline, name, replicas, root=root)[root]
    if isinstance(outline, str):
        raise RoundelError(f"Rank {root} cannot pickle its {name}: {outline}")
    if not sending:
        tensors = [torch.empty_strided(n, s, dtype=d, device=k) for n, s, d, k in outline[1]]
    _broadcast(tensors, root, name, replicas)
    if sending:
        return value
    unpacker = _Unpacker(io.BytesIO(outline[0]))
    unpacker.tensors = tensors
    return unpacker.load()
