"""Collectives between the ranks' parts of an optimizer's state and the whole of it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._errors import MismatchError, by_rank
from roundel._training.copying import share
from roundel._training.sharding import parts
from roundel._training.sharding.policy import Sharded, sharded_policy
from roundel._training.updates import indexed


def _on_cpu(entry: Any) -> Any:
    return parts.map_tensors(Tensor.cpu, entry)


def _unplaced(policy: Sharded, optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, Any]:
    """The entries of `saved` that every rank has its own of."""
    placed = {number for p, number in indexed(optimizer, saved) if p in policy.placement.holders}
    return {key: entry for key, entry in saved["state"].items() if key not in placed}


def _numbers(policy: Sharded, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, int]:
    """Ranks may list their parameters in different orders, so entries travel by name."""
    names = policy.placement.names
    return {names[p]: number for p, number in indexed(optimizer, saved) if p in names}


def gather(optimizer: Optimizer, keep: bool) -> dict[str, Any]:
    """The whole `state_dict()` on the CPU, if this rank is to `keep` it. All holders call this."""
    saved, mark = parts.without_mark(optimizer.state_dict())
    if not (mark and (policy := sharded_policy(optimizer))):
        return saved | {"state": _on_cpu(saved["state"])}
    placement, holders, state = policy.current(optimizer), policy.holders(), saved["state"]
    own = {
        placement.names[p]: (placement.rows(p), _on_cpu(state[number]))
        for p, number in indexed(optimizer, saved)
        if p in placement.holders and number in state
    }

    def each_part() -> Iterator[parts.Part[str]]:
        for rank in holders.ranks or ():
            yield share(own, rank, "full_state_dict()", holders)

    numbers = _numbers(policy, optimizer, saved)
    entries = parts.assemble(each_part(), dict.fromkeys(numbers if keep else ()))
    state = {number: entries[name] for name, number in numbers.items() if name in entries}
    return saved | {"state": state | _on_cpu(_unplaced(policy, optimizer, saved))}


def hand_out(policy: Sharded, optimizer: Optimizer, root: int, everyone: ProcessSet) -> None:
    """Give each rank its part of the whole state that the root has loaded. All ranks call this."""
    own = None
    if (whole := policy.whole) is not None:
        state, numbers = whole["state"], _numbers(policy, optimizer, whole)
        own = policy.changes, {name: _on_cpu(state[n]) for name, n in numbers.items() if n in state}
    changes, entries = share(own, root, "optimizer state", everyone)
    saved, _ = parts.without_mark(optimizer.state_dict())
    numbers = _numbers(policy, optimizer, saved)
    state = {numbers[name]: entry for name, entry in entries.items()}
    groups = optimizer.param_groups  # Loading replaces them, and a script may hold on to them.
    optimizer.load_state_dict(saved | {"state": state | _unplaced(policy, optimizer, saved)})
    optimizer.param_groups, policy.changes, policy.whole = groups, changes, None


def follow_root(policy: Sharded, optimizer: Optimizer, root: int, everyone: ProcessSet) -> None:
    """The shards' part in `broadcast_optimizer_state`. Usually each is right as it is."""
    policy.current(optimizer)
    own = policy.changes, policy.whole is not None
    found = gather_objects(own, "optimizer shards", everyone)
    if found[root][1]:
        return hand_out(policy, optimizer, root, everyone)
    counts = {rank: changes for rank, (changes, _) in found.items()}
    if len(set(counts.values())) > 1:
        raise MismatchError(
            f"broadcast_optimizer_state: rank {root} holds only its part of a sharded optimizer's "
            "state, and the other parts do not belong with it. Steps taken and states loaded:\n"
            f"{by_rank(counts)}\nOn the root, load what full_state_dict() returned. Or call "
            "roundel.checkpoint.load() on every rank."
        )
