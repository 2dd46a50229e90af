"""Reports this rank's stalls to the judge, and warns of them when the judge says so.

A rank is stalled while it has operations pending and none of them completes.
"""

import textwrap
from collections.abc import Collection, Mapping

from roundel._control.plane import ControlPlane, Event, GilHeld, Received
from roundel._engine.engine import Activity
from roundel._engine.fault import Fault
from roundel._errors import name_ranks
from roundel._health import stacks
from roundel._health.deadlock import Report, as_ranges
from roundel._health.forming import Watched
from roundel._health.judge import Complaint, Judge
from roundel._log import log
from roundel._settings import Settings

_REPORT_AFTER = 0.5
_STACK_WAIT = 1.0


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
        self._control = control
        self._settings = settings
        self._submitters = submitters
        self._judge = Judge(rank, size, control)
        self._told: dict[int, Report | None] = {}  # The latest report that each judge has had.
        self._progress: dict[int, tuple[int, float]] = {}  # For each group: settled, since when.
        self._complained_at = self._asked_at = 0.0
        self._stacks: dict[int, str] = {}
        self._dumps: dict[int, str] = {}  # Of ranks that hold the GIL, to be passed to the judge.
        # It waits for these ranks' stacks. Each comes with its latest dump, if it has held the GIL.
        self._warning: tuple[str, dict[int, str | None]] | None = None

    def handle(self, event: Event) -> None:
        self._judge.handle(event)
        match event:
            case Received(_, {"kind": "warn", "waited": waited, "late": late}):
                self._stacks.clear()
                self._warning = f"{waited}. The job goes on waiting.\n", dict(late)
                self._asked_at = self._control.now
                for rank, _ in late:
                    self._control.send(rank, {"kind": "stacks?"})
            case Received(rank, {"kind": "stacks?"}):
                self._control.send(rank, {"kind": "stacks", "text": stacks.stacks()})
            case Received(rank, {"kind": "stacks", "text": text}):
                self._stacks[rank] = text
            case GilHeld(rank, text):
                self._dumps[rank] = f"A native call holds the GIL.\n{text}"

    def review(self, groups: Mapping[int, Watched], gone: Collection[int]) -> Fault | None:
        """Called several times a second. Returns a fault that ends the whole job, if any."""
        now, judge = self._control.now, self._control.judge
        activities = {number: group.activity() for number, group in groups.items()}
        since = self._stalled_since(activities)
        stalled = bool(since) and now - min(since.values()) >= _REPORT_AFTER
        report = self._report(groups, activities, now - min(since.values())) if stalled else None
        if report != self._told.get(judge):
            self._told[judge] = report
            self._control.send(judge, {"kind": "stall", "report": report})
        for rank in [rank for rank in self._dumps if rank != judge]:  # Else it is being replaced.
            self._control.send(
                judge, {"kind": "gil stacks", "rank": rank, "text": self._dumps.pop(rank)}
            )
        if not report:
            self._warning = None
        elif not self._settings.stall_check_disable:
            self._warn_when_ready()
            number = min(since, key=since.__getitem__)
            self._complain_when_due(number, activities[number], since[number])
        return self._judge.review(gone)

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
                str(n): {
                    "ranks": as_ranges(groups[n].ranks),
                    "settled": a.settled,
                    "pending": [*a.pending],
                }
                for n, a in activities.items()
            },
            "blocked": bool(waiting) and stacks.all_blocked(waiting, self._submitters, seconds),
            "waits": sorted(waiting.values()),
        }

    def _complain_when_due(self, number: int, activity: Activity, since: float) -> None:
        """Complain at each stall check time, and every second after the stall shutdown time."""
        now = self._control.now
        overdue = 0 < self._settings.stall_shutdown_time_seconds <= now - since
        interval = max(self._settings.stall_check_time_seconds, 2 * _REPORT_AFTER)
        if overdue:
            due = now - self._complained_at >= 1
        else:
            due = now - max(since, self._complained_at) >= interval
        if due:
            self._complained_at = now
            key, label = next(iter(activity.pending.items()))
            waited = f"{label} has waited {now - since:.0f} s"
            complaint = Complaint(group=str(number), key=key, waited=waited, overdue=overdue)
            self._control.send(self._control.judge, {"kind": "complaint", "complaint": complaint})

    def _warn_when_ready(self) -> None:
        if self._warning:
            text, dumps = self._warning
            answered = all(rank in self._stacks for rank in dumps)
            if answered or self._control.now - self._asked_at > _STACK_WAIT:
                self._warning = None
                for rank, dump in dumps.items():
                    stack = self._stacks.get(rank) or dump or "It did not answer.\n"
                    text += f"Rank {rank} is here:\n{textwrap.indent(stack, '  ')}"
                log.warning("%s", text.rstrip())
