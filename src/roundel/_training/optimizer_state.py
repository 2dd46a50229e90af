"""Copies all of an optimizer's state: to other ranks, or aside for a rollback.

The tables are copied as they are, since `load_state_dict` casts them to the parameters' dtypes.
Whatever else a class keeps goes through its own `state_dict` and `load_state_dict`.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._errors import MismatchError, by_rank
from roundel._training import registry
from roundel._training.copying import root_of, share
from roundel._training.locality import locality_of, replicas_of
from roundel._training.parameters import Named, name_parameters, place_name
from roundel._training.sharding import whole
from roundel._training.sharding.policy import sharded_policy
from roundel._training.updates import PER_RANK

Groups = list[list[Tensor]]
_WHAT = "broadcast_optimizer_state"
_SHARED = ("state", "param_groups")


def check_optimizer(what: str, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{what} takes a torch.optim.Optimizer, not {optimizer!r:.80}.")


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer`, and then all those that it holds, as Lookahead and SAM do."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            value = list(value.values()) if isinstance(value, dict) else value
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Optimizer) and item not in found:
                    found.append(item)
    return found


def _groups(optimizer: Optimizer) -> Groups:
    return [list(group["params"]) for group in optimizer.param_groups]


def _tables(optimizer: Optimizer) -> list[dict[Any, Any]]:
    policy = getattr(optimizer, "_policy", None)
    return [optimizer.state, policy.copies if policy else {}]


def _trackers(optimizers: Iterable[Optimizer]) -> list[Any]:
    return [tracker for each in optimizers if (tracker := getattr(each, "_tracker", None))]


def _policies(optimizers: Iterable[Optimizer]) -> list[Any]:
    return [policy for each in optimizers if (policy := getattr(each, "_policy", None))]


class _Contents:
    """What `optimizers` hold for the parameters that `replicas` share, or for all if it is None.

    If that is the optimizers' own `process_set`, it includes what belongs to no parameter. It
    never includes the state that a sharded optimizer has divided among the ranks.
    """

    def __init__(
        self, optimizers: list[Optimizer], replicas: ProcessSet | None, process_set: ProcessSet
    ) -> None:
        self._optimizers, self._replicas, self._process_set = optimizers, replicas, process_set
        self._whole = replicas in (None, process_set)

    def _is_shared(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        if (locality := locality_of(parameter)) is None and sharded_policy(optimizer):
            return False
        return self._replicas in (None, replicas_of(locality, self._process_set))

    @contextlib.contextmanager
    def _without_shards(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for policy in filter(None, map(sharded_policy, self._optimizers)):
                stack.enter_context(policy.left_out())
            yield

    def _local_options(self, optimizer: Optimizer) -> tuple[str, ...]:
        tracker = self._replicas and getattr(optimizer, "_tracker", None)
        return "params", *(tracker.options.local_options if tracker else ())

    def read(self) -> tuple[Any, list[Any]]:
        outer, parts = self._optimizers[0], []
        for optimizer in self._optimizers:
            shared = (p for g in _groups(optimizer) for p in g if self._is_shared(optimizer, p))
            state = [[table.get(p) for table in _tables(optimizer)] for p in shared]
            local, groups = self._local_options(optimizer), optimizer.param_groups
            options = [{k: v for k, v in group.items() if k not in local} for group in groups]
            other = {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)}
            parts.append((state, options, other) if self._whole else (state, None, None))
        plain = getattr(outer, "_plain_class", type(outer))
        hooked = getattr(outer, "_optimizer_state_dict_post_hooks", None)
        extends = any(each.extends_state for each in _policies([outer]))
        extends |= any(tracker.options.quantized for tracker in _trackers([outer]))
        if not (
            self._whole and (hooked or extends or plain.state_dict is not Optimizer.state_dict)
        ):
            return None, parts
        with self._without_shards():
            saved = outer.state_dict()
        if self._replicas and PER_RANK in saved:
            saved[PER_RANK] = None  # Each rank fills in its own.
        return saved, parts

    def write(self, contents: tuple[Any, list[Any]]) -> None:
        saved, parts = contents
        before = [list(map(dict, _tables(optimizer))) for optimizer in self._optimizers]
        if saved is not None:
            if self._replicas and PER_RANK in saved:
                saved = saved | {PER_RANK: self._optimizers[0].state_dict().get(PER_RANK, {})}
            # Loading replaces these objects, which an outer and an inner optimizer may share.
            held = [{k: v for k, v in vars(o).items() if k in _SHARED} for o in self._optimizers]
            with self._without_shards():
                self._optimizers[0].load_state_dict(saved)
            for optimizer, attributes in zip(self._optimizers, held, strict=True):
                vars(optimizer).update(attributes)
        for optimizer, part, tables in zip(self._optimizers, parts, before, strict=True):
            state, options, other = iter(part[0]), part[1], part[2]
            parameters = [p for group in _groups(optimizer) for p in group]
            values = [
                next(state) if self._is_shared(optimizer, p) else [table.get(p) for table in tables]
                for p in parameters
            ]
            for index, table in enumerate(_tables(optimizer)):
                for key in [key for key in table if self._whole or isinstance(key, Tensor)]:
                    del table[key]
                pairs = zip(parameters, values, strict=True)
                table.update({p: beside(p, v[index]) for p, v in pairs if v[index] is not None})
            if not self._whole:
                continue
            optimizer.state.update(other)
            local = self._local_options(optimizer)
            for group, new in zip(optimizer.param_groups, options, strict=True):
                kept = {key: group[key] for key in local if key in group}
                for key, value in new.items():  # A script may hold a rate that is a tensor.
                    if key in group and _same_form(old := group[key], value):
                        old.detach().copy_(value)
                        kept[key] = old
                group.clear()
                group.update(new | kept)


def _same_form(old: Any, new: Any) -> bool:
    tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    return tensors and (old.shape, old.dtype) == (new.shape, new.dtype)


def beside(parameter: Tensor, state: Any) -> Any:
    """A parameter's state, with what is on a GPU moved to the parameter's own."""
    if not parameter.is_cuda or not isinstance(state, dict):
        return state
    return {
        key: value.to(parameter.device) if isinstance(value, Tensor) and value.is_cuda else value
        for key, value in state.items()
    }


def _set_groups(optimizer: Optimizer, groups: Groups) -> None:
    """A group that holds the same parameters as before keeps its dictionary."""
    old: dict[frozenset[int], list[dict[str, Any]]] = {}  # Several may be empty.
    for group in reversed(optimizer.param_groups):
        old.setdefault(frozenset(map(id, group["params"])), []).append(group)
    found = (old.get(frozenset(map(id, parameters))) for parameters in groups)
    optimizer.param_groups[:] = [same.pop() if same else {"params": []} for same in found]
    for group, parameters in zip(optimizer.param_groups, groups, strict=True):
        group["params"][:] = parameters
    if policy := getattr(optimizer, "_policy", None):
        policy.adopt(optimizer)


class Snapshot:
    """A copy in this process, which also knows what parameters each group held."""

    @torch.inference_mode(False)
    def __init__(self, optimizer: Optimizer) -> None:
        self._groups = {each: _groups(each) for each in with_inner(optimizer)}
        self._contents = _Contents(list(self._groups), None, global_process_set)
        self._saved = copy.deepcopy(self._contents.read())

    @torch.inference_mode(False)
    def restore(self) -> None:
        for optimizer, groups in self._groups.items():
            _set_groups(optimizer, groups)
        self._contents.write(copy.deepcopy(self._saved))
        for tracker in _trackers(self._groups):
            tracker.parameters.forget_added()


def _describe(parameter: Tensor) -> str:
    return "rank-local" if locality_of(parameter) else str(tuple(parameter.shape))


def _pair(optimizer: Optimizer, theirs: list[list[tuple[str, str]]], known: Named) -> Any:
    """This rank's parameters in the root's groups and order, or else what differs, with values.

    `theirs` has the name and shape of each. Places count only if the two share no real name.
    """
    names, groups = name_parameters(optimizer, known), _groups(optimizer)
    places = {place_name(g, i): p for g, group in enumerate(groups) for i, p in enumerate(group)}
    own = dict(known) | {names[id(p)]: p for group in groups for p in group}
    by_name = any(name in own and name not in places for group in theirs for name, _ in group)
    paired: Groups = [[] for _ in theirs]
    for number, group in enumerate(theirs):
        for place, (name, shape) in enumerate(group):
            parameter = own.get(name) if by_name else places.get(place_name(number, place))
            found = "absent" if parameter is None else _describe(parameter)
            if parameter is None or found != shape:
                what = f'"{name}"' if by_name else f"parameter {place} in group {number}"
                return f"shape of {what}", shape, found
            paired[number].append(parameter)
    return paired


def _arrange(
    optimizer: Optimizer, known: Named, root: int, process_set: ProcessSet, regroup: bool
) -> None:
    """List the parameters as the root does. Only with `regroup` may a group's members change."""
    names, groups = name_parameters(optimizer, known), _groups(optimizer)
    layout = [[(names[id(p)], _describe(p)) for p in group] for group in groups]
    theirs = gather_objects(layout, "optimizer groups", process_set, root=root)[root]
    paired = _pair(optimizer, theirs, known)
    if isinstance(paired, list) and not regroup:
        members = [sorted(sorted(map(id, group)) for group in each) for each in (paired, groups)]
        if members[0] != members[1]:
            paired = "size of each parameter group", [*map(len, theirs)], [*map(len, groups)]
    problem = paired if isinstance(paired, tuple) else None
    for rank, found in gather_objects(problem, "optimizer groups", process_set).items():
        if found:
            raise MismatchError(
                f"{_WHAT}: the {found[0]} differs across ranks.\n"
                f"{by_rank({root: found[1], rank: found[2]})}\nBuild the same optimizer on every "
                "rank. In an elastic job, add only parameters of a model that is in the state."
            )
    _set_groups(optimizer, paired)


def copy_state(
    optimizer: Optimizer,
    root: int,
    process_set: ProcessSet | None,
    known: Named = (),
    *,
    regroup: bool = False,
) -> ProcessSet:
    """`broadcast_optimizer_state`, which may be told of names. Returns the process set.

    With `regroup`, the parameter groups become the root's, taking what they lack from `known`, and
    the caller divides the state of sharded optimizers anew.
    """
    check_optimizer(_WHAT, optimizer)
    registry.members()
    optimizers = with_inner(optimizer)
    trackers = _trackers(optimizers)
    process_set = process_set or (trackers[0].options.everyone if trackers else global_process_set)
    root = start.check_root(_WHAT, root, process_set._require(_WHAT))
    known = [*(pair for tracker in trackers for pair in tracker.parameters.known()), *known]
    orders = [list(each.param_groups) for each in optimizers]
    for each in optimizers:
        _arrange(each, known, root, process_set, regroup)

    parameters = (p for each in optimizers for group in _groups(each) for p in group)
    sets = [process_set, *(replicas_of(locality_of(p), process_set) for p in parameters)]
    for replicas in filter(None, dict.fromkeys(sets)):
        contents = _Contents(optimizers, replicas, process_set)
        theirs = share(own := contents.read(), root_of(replicas, root), "optimizer state", replicas)
        if theirs is not own:
            with torch.inference_mode(False):
                contents.write(theirs)
    for each, order in zip(optimizers, orders, strict=True) if not regroup else ():
        if policy := sharded_policy(each):
            whole.follow_root(policy, each, root, process_set)
        each.param_groups[:] = order  # Schedulers know the groups by their places.

    registry.members()
    trackers = [each for tracker in trackers for each in (tracker, *tracker.partners)]
    counts = [(tracker.number, tracker.steps, tracker.reductions) for tracker in trackers]
    counts = gather_objects(counts, "optimizer steps", process_set, root=root)[root]
    for tracker, (number, *count) in zip(trackers, counts, strict=False):
        if tracker.options.everyone is process_set:
            registry.current().renumber(tracker, number)
            tracker.realign(*count)
    registry.members()
    for policy in _policies(optimizers):
        policy.realign()
    return process_set


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int = 0, *, process_set: ProcessSet | None = None
) -> None:
    """Give every rank all that the root's `optimizer.state_dict()` holds. No step is taken.

    All ranks of `process_set` must call this; by default it is the one that the optimizer was
    wrapped with. They need not have any state yet. Parameters pair up by name if they have names,
    from the model or from `named_parameters()`. The state of shards and of rank-local parameters
    is left alone, as are `local_options`. With `shard=`, each rank gets its part of a whole state
    that the root has loaded since the last step, and otherwise keeps the part that it has.

    Args:
        optimizer: Any PyTorch optimizer, wrapped or not. It is changed in place.
        root_rank: The rank whose state is copied.

    Raises:
        MismatchError: On every rank, if their parameter groups differ in size or shapes.
    """
    copy_state(optimizer, root_rank, process_set)
