"""A group that still waits for members. The watchdog sees it, so a deadlock there shows too."""

from collections.abc import Collection, Sequence

from roundel._engine.engine import Activity, Engine
from roundel._engine.fault import Fault
from roundel._engine.request import key_of

FIRST_BARRIER = "start"


class FormingGroup:
    """It looks like an engine whose first barrier is pending. `waiters` are the blocked threads."""

    rounds_done = 0

    def __init__(self, number: int, ranks: Sequence[int], waiters: Collection[int]) -> None:
        self.number = number
        self.ranks = tuple(ranks)
        self._waiters = waiters

    def activity(self) -> Activity:
        key = key_of("barrier", FIRST_BARRIER)
        return Activity(0, {key: "the forming of a group"}, dict.fromkeys([*self._waiters], key))

    def abort(self, fault: Fault) -> None:
        """The thread that opens it asks the watchdog for faults itself."""


Watched = Engine | FormingGroup
