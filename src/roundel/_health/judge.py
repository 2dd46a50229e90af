"""The one rank that holds all stall reports, and says from them who is late or deadlocked."""

from collections.abc import Collection
from typing import TypedDict

from roundel._control.plane import ControlPlane, Event, Received
from roundel._engine.fault import Fault
from roundel._errors import name_ranks
from roundel._health.deadlock import Report, absentees, find_deadlock, members

_CONFIRM_FOR = 0.75  # A signal or a thread about to start gets this long to end a deadlock.
_MOST_STACKS = 3


class Complaint(TypedDict):
    """A rank has waited past the stall check time, or if `overdue`, the stall shutdown time."""

    group: str
    key: int
    waited: str  # As in 'allreduce "loss" has waited 60 s'.
    overdue: bool


class Judge:
    """Every rank has one, since any may have to take over. It hears only while it is the judge."""

    def __init__(self, rank: int, size: int, control: ControlPlane) -> None:
        self._rank, self._size, self._control = rank, size, control
        self._reports: dict[int, Report] = {}
        self._changed_at = 0.0
        self._complaints: dict[tuple[str, int], dict[int, Complaint]] = {}  # By operation and rank.
        self._gil_stacks: dict[int, str] = {}  # For ranks that cannot answer a request for theirs.

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "stall", "report": report}):
                self._changed_at = self._control.now
                if report:
                    self._reports[rank] = report
                else:
                    self._reports.pop(rank, None)
            case Received(rank, {"kind": "complaint", "complaint": complaint}):
                operation = complaint["group"], complaint["key"]
                self._complaints.setdefault(operation, {})[rank] = complaint
            case Received(_, {"kind": "gil stacks", "rank": rank, "text": text}):
                self._gil_stacks[rank] = text

    def review(self, gone: Collection[int]) -> Fault | None:
        """Returns a fault that ends the whole job, if any."""
        complaints, self._complaints = self._complaints, {}
        if self._control.judge != self._rank:
            self._changed_at = self._control.now  # On taking over, give the ranks time to report.
            return None
        if self._control.now - self._changed_at >= _CONFIRM_FOR and (
            deadlock := find_deadlock(self._reports, self._size, gone)
        ):
            return Fault("deadlock", deadlock)
        faults = [self._answer(*operation, each) for operation, each in complaints.items()]
        return next(filter(None, faults), None)

    def _answer(self, number: str, key: int, complaints: dict[int, Complaint]) -> Fault | None:
        views = (self._reports[r]["groups"].get(number) for r in complaints if r in self._reports)
        if not (group := next(filter(None, views), None)) or key not in group["pending"]:
            return None
        if not (late := absentees(self._reports, number, group, key)):
            return None
        for complaint in complaints.values():
            if complaint["overdue"]:
                return Fault(
                    "deadlock",
                    f"{complaint['waited']} for {name_ranks(late)}, which is the limit that "
                    "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS sets.",
                )
        if (first := min(set(members(group)) - set(late))) in complaints:  # One rank warns.
            waited = f"{complaints[first]['waited']} for {name_ranks(late)}"
            shown = [[rank, self._gil_stacks.get(rank)] for rank in late[:_MOST_STACKS]]
            self._control.send(first, {"kind": "warn", "waited": waited, "late": shown})
        return None
