"""Lets a rank that has run out of data go on looking after its rows.

Such a rank waits in join(), where the engine can only add zeros in its name. When the active ranks
need more of it they call join() too, which ends the wait for everyone. That is a *meeting*: the
active ranks name a task, all ranks do it, and the joined ranks go back to waiting.
"""

from collections.abc import Callable
from typing import Any

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet

_NAME = "tasks for ranks in join()"

Task = Callable[[int], object]
"""It is pickled, and then called on each joined rank with the first of the active ranks."""


def _meet(process_set: ProcessSet, message: Task | bool) -> tuple[int, dict[int, Any]]:
    """An active rank's `message` is its task. A joined rank's says whether it has done any."""
    return start.join(process_set), gather_objects(message, _NAME, process_set)


def _first_active(messages: dict[int, Any]) -> int | None:
    return next((rank for rank, message in messages.items() if callable(message)), None)


def call_meeting(process_set: ProcessSet, task: Task) -> int:
    """Have the joined ranks do `task`. All active ranks call this, and it returns their first."""
    first = _first_active(_meet(process_set, task)[1])
    assert first is not None
    return first


def attend_meetings(process_set: ProcessSet) -> int:
    """Wait until every rank has joined, doing the tasks that come up. Returns the last to join."""
    last, messages = _meet(process_set, False)
    while (first := _first_active(messages)) is not None:
        messages[first](first)
        last, messages = _meet(process_set, True)
    # A rank that came back from a task may have arrived after those that trained the longest.
    return max(rank for rank in messages if not messages[rank]) if messages[last] else last
