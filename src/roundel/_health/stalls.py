"""Reports this rank's stalls to its peers, and warns or fails the job from all their reports.

A rank is stalled while it has operations pending and none of them completes.
"""

import textwrap
from collections.abc import Collection, Mapping

from roundel._control.plane import ControlPlane, Event, GilHeld, Received
from roundel._engine.engine import Activity
from roundel._engine.fault import Fault
from roundel._errors import name_ranks
from roundel._health import stacks
from roundel._health.deadlock import Report, absentees, find_deadlock
from roundel._health.forming import Watched
from roundel._log import log
from roundel._settings import Settings

_REPORT_AFTER = 0.5
_CONFIRM_FOR = 0.75  # A signal or a thread about to start gets this long to end a deadlock.
_STACK_WAIT = 1.0
_MOST_STACKS = 3


class Stalls:
    """Runs on the watchdog's thread. Times are those of the control plane's clock."""

    def __init__(
        self,
        rank: int,
        size: int,
        control: ControlPlane,
        settings: Settings,
        submitters: dict[int, int],
    ) -> None:
        self._rank = rank
        self._size = size
        self._control = control
        self._settings = settings
        self._submitters = submitters
        self._reports: dict[int, Report] = {}
        self._changed_at = 0.0  # When a report last changed.
        self._progress: dict[int, tuple[int, float]] = {}  # For each group: settled, since when.
        self._warned_at = 0.0
        self._stacks: dict[int, str] = {}
        self._gil_stacks: dict[int, str] = {}  # For ranks that cannot answer a request for theirs.
        self._warning: tuple[str, list[int]] | None = None  # It waits for these ranks' stacks.

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "stall", "report": report}):
                self._keep(rank, report)
            case Received(rank, {"kind": "stacks?"}):
                self._control.send(rank, {"kind": "stacks", "text": stacks.stacks()})
            case Received(rank, {"kind": "stacks", "text": text}):
                self._stacks[rank] = text
            case GilHeld(rank, text):
                self._gil_stacks[rank] = f"A native call holds the GIL.\n{text}"

    def _keep(self, rank: int, report: Report | None) -> None:
        self._changed_at = self._control.now
        if report:
            self._reports[rank] = report
        else:
            self._reports.pop(rank, None)

    def review(self, groups: Mapping[int, Watched], gone: Collection[int]) -> Fault | None:
        """Called several times a second. Returns a fault that ends the whole job, if any."""
        now = self._control.now
        activities = {number: group.activity() for number, group in groups.items()}
        since = self._stalled_since(activities)
        stalled = bool(since) and now - min(since.values()) >= _REPORT_AFTER
        report = self._report(groups, activities, now - min(since.values())) if stalled else None
        if report != self._reports.get(self._rank):
            self._keep(self._rank, report)
            self._control.broadcast({"kind": "stall", "report": report})
        if not report:
            self._warning = None
            return None
        if now - self._changed_at >= _CONFIRM_FOR and (
            deadlock := find_deadlock(self._reports, self._size, gone)
        ):
            return Fault("deadlock", deadlock)
        if self._settings.stall_check_disable:
            return None
        self._warn_when_ready()
        number = min(since, key=since.__getitem__)
        return self._check_limits(report, number, activities[number], since[number])

    def _stalled_since(self, activities: Mapping[int, Activity]) -> dict[int, float]:
        """When each group that has operations pending last made progress."""
        before, self._progress = self._progress, {}
        for number, activity in activities.items():
            if activity.pending:
                settled, at = before.get(number, (None, 0.0))
                at = at if settled == activity.settled else self._control.now
                self._progress[number] = activity.settled, at
        return {number: at for number, (_, at) in self._progress.items()}

    def _report(
        self, groups: Mapping[int, Watched], activities: Mapping[int, Activity], seconds: float
    ) -> Report:
        waiting = {}
        for number, activity in activities.items():
            among = f" among {name_ranks(groups[number].ranks)}" if number else ""
            for thread, key in activity.waiting.items():
                label = activity.pending.get(key, "an operation")
                waiting[thread] = f"{label}{among} at {stacks.users_line(thread)}"
        return {
            "groups": {
                str(n): {"ranks": [*groups[n].ranks], "settled": a.settled, "pending": [*a.pending]}
                for n, a in activities.items()
            },
            "blocked": bool(waiting) and stacks.all_blocked(waiting, self._submitters, seconds),
            "waits": sorted(waiting.values()),
        }

    def _check_limits(
        self, report: Report, number: int, activity: Activity, since: float
    ) -> Fault | None:
        """Begin a warning after the stall check time, and fail after the stall shutdown time."""
        now, patience = self._control.now, self._settings.stall_check_time_seconds
        overdue = 0 < self._settings.stall_shutdown_time_seconds <= now - since
        if not overdue and now - max(since, self._warned_at) < max(patience, 2 * _REPORT_AFTER):
            return None
        key, label = next(iter(activity.pending.items()))
        group = report["groups"][str(number)]
        if not (late := absentees(self._reports, str(number), group, key)):
            return None
        waited = f"{label} has waited {now - since:.0f} s for {name_ranks(late)}"
        if overdue:
            return Fault(
                "deadlock",
                f"{waited}, which is the limit that ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS sets.",
            )
        self._warned_at = now
        if self._rank == min(set(group["ranks"]) - set(late)):  # One warning, not one per rank.
            self._stacks.clear()
            self._warning = (f"{waited}. The job goes on waiting.\n", late[:_MOST_STACKS])
            for rank in late[:_MOST_STACKS]:
                self._control.send(rank, {"kind": "stacks?"})
        return None

    def _warn_when_ready(self) -> None:
        if self._warning:
            headline, asked = self._warning
            answered = all(rank in self._stacks for rank in asked)
            if answered or self._control.now - self._warned_at > _STACK_WAIT:
                self._warning = None
                log.warning("%s", headline + "".join(map(self._stack_of, asked)).rstrip())

    def _stack_of(self, rank: int) -> str:
        stack = self._stacks.get(rank) or self._gil_stacks.get(rank) or "It did not answer.\n"
        return f"Rank {rank} is here:\n{textwrap.indent(stack, '  ')}"
