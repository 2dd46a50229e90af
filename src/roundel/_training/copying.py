"""Copies one rank's weights and optimizer state to the others."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._errors import MismatchError, RoundelError, by_rank
from roundel._training.locality import localities_by_address, locality_of, replicas_of
from roundel._training.reducer import reducers_in_job

Named = list[tuple[str, Tensor]]


def check_optimizer(what: str, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{what} takes a torch.optim.Optimizer, not {optimizer!r:.80}.")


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


def weights_of(optimizer: Optimizer, model: nn.Module | None) -> Named:
    """The model's parameters and buffers, and any other parameters of the optimizer."""
    named = [] if model is None else _named(model)
    known = {id(tensor) for _, tensor in named}
    for number, group in enumerate(optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            if id(parameter) not in known:
                named.append((f"group {number}, parameter {place}", parameter))
    return named


def _root_of(replicas: ProcessSet, root: int) -> int:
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


def copy_tensors(
    named: Named, root: int, process_set: ProcessSet, *, aliases: bool = False
) -> None:
    """Broadcast each tensor among its replicas, from `root` or else from the first of them."""
    marked = localities_by_address()
    shares: dict[ProcessSet, Named] = {process_set: []}
    for name, tensor in named:
        if is_lazy(tensor):
            raise ValueError(
                f'"{name}" belongs to a lazy module and has no values yet. '
                "Run the model on one batch first."
            )
        locality = locality_of(tensor)
        if locality is None and marked and tensor.layout == torch.strided:
            locality = marked.get(tensor.data_ptr())
        if replicas := replicas_of(locality, process_set):
            shares.setdefault(replicas, []).append((name, tensor))
    for replicas, share in shares.items():
        dense = [(name, tensor) for name, tensor in share if tensor.layout == torch.strided]
        names, tensors = [name for name, _ in dense], [tensor for _, tensor in dense]
        source = _root_of(replicas, root)
        _broadcast(tensors, source, "parameters", replicas, names)
        if sparse := [(name, tensor) for name, tensor in share if tensor.layout != torch.strided]:
            own = [tensor.detach().cpu() for _, tensor in sparse]
            values = _share(own, source, "parameters", replicas)
            for pair, value in zip(sparse, values, strict=True) if values is not own else ():
                _assign_sparse(*pair, value, aliases)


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

    It takes a module (its parameters and buffers, frozen ones too), a `state_dict()`, or an
    iterable of tensors or of (name, tensor) pairs. Shards and rank-local tensors are left alone.

    Raises:
        MismatchError: On every rank, if their names, shapes or dtypes differ.
    """
    named = _named(parameters)
    engine = process_set._require("broadcast_parameters")
    root = start.check_root("broadcast_parameters", root_rank, engine)
    copy_tensors(named, root, process_set, aliases=isinstance(parameters, Mapping))
    reducers_in_job()  # If the job is a new one, they must be ready for the next backward pass.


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


def _share(value: Any, root: int, name: str, replicas: ProcessSet) -> Any:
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


def _beside(parameter: Tensor, state: Any) -> Any:
    """A parameter's state, with what is on a GPU moved to the parameter's own."""
    if not parameter.is_cuda or not isinstance(state, dict):
        return state
    return {
        key: value.to(parameter.device) if isinstance(value, Tensor) and value.is_cuda else value
        for key, value in state.items()
    }


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int = 0, *, process_set: ProcessSet | None = None
) -> None:
    """Give every rank the root's optimizer state and options. No step is taken.

    All ranks of `process_set` must call this; by default it is the one that the optimizer was
    wrapped with. They need not have any state yet. That of shards and of rank-local parameters
    is left alone, as are `local_options`.

    Raises:
        MismatchError: On every rank, if their parameter groups differ in size or shapes.
    """
    what = "broadcast_optimizer_state"
    check_optimizer(what, optimizer)
    reducers_in_job()
    reducer, masters = getattr(optimizer, "_reducer", None), getattr(optimizer, "_masters", None)
    process_set = process_set or (reducer.options.process_set if reducer else global_process_set)
    root = start.check_root(what, root_rank, process_set._require(what))
    _check_groups(optimizer, process_set)

    shares: dict[ProcessSet, list[Tensor]] = {process_set: []}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if replicas := replicas_of(locality_of(parameter), process_set):
                shares.setdefault(replicas, []).append(parameter)
    copies = masters.copies if masters else {}
    for replicas, parameters in shares.items():
        own = [(optimizer.state.get(p), copies.get(p)) for p in parameters]
        theirs = _share(own, _root_of(replicas, root), "optimizer state", replicas)
        for parameter, values in zip(parameters, theirs, strict=True) if theirs is not own else ():
            for table, value in zip((optimizer.state, copies), values, strict=True):
                table.pop(parameter, None)
                if value is not None:
                    table[parameter] = _beside(parameter, value)

    kept = ("params", *(reducer.options.local_options if reducer else ()))
    reducers = [reducer, *reducer.partners] if reducer else []
    options, common, counts = _share(
        (
            [{k: v for k, v in group.items() if k not in kept} for group in optimizer.param_groups],
            {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
            [(r.number, r.ledger.steps, r.ledger.reductions) for r in reducers],
        ),
        root,
        "optimizer options",
        process_set,
    )
    for group, values in zip(optimizer.param_groups, options, strict=True):
        for key in group.keys() - values.keys() - set(kept):
            del group[key]
        group.update(values)
    optimizer.state.update(common)
    for each, (number, *count) in zip(reducers, counts, strict=False):
        if each.options.process_set is process_set:
            each.renumber(number)
            each.realign(*count)


def _check_groups(optimizer: Optimizer, process_set: ProcessSet) -> None:
    own = {"number of parameter groups": str(len(optimizer.param_groups))}
    for number, group in enumerate(optimizer.param_groups):
        own[f"size of parameter group {number}"] = str(len(group["params"]))
        for place, parameter in enumerate(group["params"]):
            shape = "rank-local" if locality_of(parameter) else str(tuple(parameter.shape))
            own[f"shape of parameter {place} in group {number}"] = shape
    everyone = gather_objects(own, "optimizer groups", process_set)
    for key in everyone[min(everyone)]:
        values = {rank: table.get(key) for rank, table in everyone.items()}
        if len(set(values.values())) > 1:
            raise MismatchError(
                f"broadcast_optimizer_state: the {key} differs across ranks.\n{by_rank(values)}\n"
                "Build the same optimizer on every rank."
            )
