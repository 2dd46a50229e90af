"""Lets ranks run out of data at different times, and makes their replicas equal afterwards."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._training import copying, registry
from roundel._training.checks.replicas import and_more, differing
from roundel._training.gradients.tracker import Tracker
from roundel._training.optimizer_state import broadcast_optimizer_state
from roundel._training.sharding.meetings import attend_meetings


def join(process_set: ProcessSet = global_process_set, *, state: Iterable[Any] = ()) -> int:
    """Say that this rank has no more batches, and wait until every rank has. Returns the last.

    Meanwhile this rank adds zeros to the others' reductions, and averages are over the ranks
    that are still active. If it has missed steps of a wrapped optimizer, all ranks then get the
    last one's parameters, buffers, optimizer state and options. A rank that holds a part of a
    sharded optimizer's state goes on updating that part while it waits.

    Args:
        process_set: The ranks that train together. Each of them must call this.
        state: Further objects to copy from the last rank, such as schedulers and a `GradScaler`.
            Each has `state_dict` and `load_state_dict`. All ranks list them in the same order.

    Raises:
        MismatchError: If ranks that took the same steps hold different weights.
    """
    objects = _stateful(state)
    last = attend_meetings(process_set)
    trackers = {
        tracker.number: tracker
        for tracker in registry.members()
        if tracker.options.process_set is process_set and tracker.parameters.optimizer()
    }
    counts = {number: (t.steps, t.reductions) for number, t in trackers.items()}
    everyone = gather_objects(counts, "optimizers after join()", process_set)
    for number, tracker in sorted(trackers.items()):
        seen = {table.get(number) for table in everyone.values()}
        if None in seen:  # One that a rank has let go of is out of use.
            continue
        if len(seen) > 1:
            _catch_up(tracker, last, counts[number] == everyone[last][number])
        elif any(gather_objects(tracker.is_unverified(), "join() check", process_set).values()):
            tracker.check_now("after join()")
    for each in objects:
        if isinstance(each, nn.Module):
            copying.broadcast_parameters(each, last, process_set=process_set)
        elif isinstance(each, Optimizer):
            broadcast_optimizer_state(each, last, process_set=process_set)
        else:
            theirs = copying.share(own := each.state_dict(), last, "state", process_set)
            if theirs is not own:
                each.load_state_dict(theirs)
    return last


def _stateful(state: Any) -> list[Any]:
    values = state.values() if isinstance(state, Mapping) else state
    single = hasattr(state, "state_dict") or not isinstance(values, Iterable)
    objects = [state] if single else list(values)
    for each in objects:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"join: state takes objects with state_dict() and load_state_dict(), not "
                f"{each!r:.80}. Send other values with broadcast_object() afterwards."
            )
    return objects


def _catch_up(tracker: Tracker, last: int, up_to_date: bool) -> None:
    """Copy the last rank's replica. That should change nothing where no step was missed."""
    optimizer, process_set = tracker.parameters.optimizer(), tracker.options.process_set
    assert optimizer is not None
    weights = copying.weights_of(optimizer, tracker.parameters.known(), tracker.parameters.model)
    # A buffer that has another shape on each rank is a cache, such as a mask for the longest input.
    shapes = {name: t.shape for name, t in weights if not isinstance(t, nn.Parameter)}
    caches = differing(gather_objects(shapes, "join() buffers", process_set).values())
    changed = copying.copy_tensors([w for w in weights if w[0] not in caches], last, process_set)
    broadcast_optimizer_state(optimizer, last)
    if (check := tracker.checks.get(process_set)) and check.every:
        drifted = [name for name, _ in check.weights if name in changed and not check.nudged]
        found = gather_objects(drifted * up_to_date, "join() check", process_set)
        for rank in filter(found.get, found):
            return check.report(
                f"{tracker.name}, after join(): Replicas differ in the parameter "
                f"{and_more(found[rank])}, although ranks {rank} and {last} took the same steps.\n"
                "Make every change to the weights or their gradients on all ranks."
            )
