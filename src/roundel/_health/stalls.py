"""Reports this rank's standstills to its peers, and acts on what all the reports show."""

import textwrap
from collections.abc import Collection, Mapping

from roundel._control.plane import ControlPlane, Message
from roundel._engine.engine import Activity
from roundel._engine.fault import Fault
from roundel._errors import name_ranks
from roundel._health import stacks
from roundel._health.deadlock import Report, absentees, find_deadlock
from roundel._health.forming import Watched
from roundel._log import log
from roundel._settings import Settings

_REPORT_AFTER = 0.5
_CONFIRM_FOR = 0.75  # A signal or a thread about to start gets this long to prove a verdict wrong.
_STACK_WAIT = 1.0
_MOST_STACKS = 3


class Stalls:
    """Runs on the watchdog's thread. Times are those of the watchdog's own clock."""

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
        self._news_at = 0.0  # When a report last changed.
        self._progress: dict[int, tuple[int, float]] = {}  # For each group: settled, since when.
        self._warned_at = 0.0
        self._stacks: dict[int, str] = {}
        self._held: dict[int, str] = {}  # Stacks sent while a call held the rank's GIL.
        self._warning: tuple[str, list[int]] | None = None  # Waiting for stacks.

    def hear(self, peer: int, message: Message, now: float) -> None:
        if "report" in message:
            self._file(peer, message["report"], now)
        elif "show_stacks" in message:
            self._control.send({"stacks": stacks.stacks()}, [peer])
        elif "stacks" in message:
            self._stacks[peer] = message["stacks"]
        elif "held" in message:
            self._held[peer] = "A native call holds the GIL.\n" + message["held"]

    def _file(self, rank: int, report: Report | None, now: float) -> None:
        self._news_at = now
        if report:
            self._reports[rank] = report
        else:
            self._reports.pop(rank, None)

    def review(
        self, engines: Mapping[int, Watched], gone: Collection[int], now: float
    ) -> Fault | None:
        """Called on every tick. Returns a fault that ends the whole job, if there is one."""
        activities = {number: engine.activity() for number, engine in engines.items()}
        self._progress = {
            number: old
            if (old := self._progress.get(number)) and old[0] == a.settled
            else (a.settled, now)
            for number, a in activities.items()
            if a.pending
        }
        since = {number: began for number, (_, began) in self._progress.items()}
        stuck = bool(since) and now - min(since.values()) >= _REPORT_AFTER
        report = self._report(engines, activities) if stuck else None
        if report != self._reports.get(self._rank):
            self._file(self._rank, report, now)
            self._control.send({"report": report})
        if not report:
            self._warning = None
            return None
        if now - self._news_at >= _CONFIRM_FOR and (
            deadlock := find_deadlock(self._reports, self._size, gone)
        ):
            return Fault("deadlock", deadlock)
        if self._settings.stall_check_disable:
            return None
        number = min(since, key=since.__getitem__)
        return self._check_stall(report, number, activities[number], since[number], now)

    def _report(self, engines: Mapping[int, Watched], activities: Mapping[int, Activity]) -> Report:
        waiting = {}
        for number, activity in activities.items():
            among = f" among {name_ranks(engines[number].ranks)}" if number else ""
            for thread, key in activity.waiting.items():
                label = activity.pending.get(key, "an operation")
                waiting[thread] = f"{label}{among} at {stacks.users_line(thread)}"
        return {
            "groups": {
                str(n): {
                    "ranks": list(engines[n].ranks),
                    "settled": a.settled,
                    "pending": [*a.pending],
                }
                for n, a in activities.items()
            },
            "blocked": bool(waiting) and stacks.all_blocked(waiting, self._submitters),
            "waits": sorted(waiting.values()),
        }

    def _check_stall(
        self, report: Report, number: int, activity: Activity, since: float, now: float
    ) -> Fault | None:
        if self._warning:
            headline, asked = self._warning
            if all(rank in self._stacks for rank in asked) or now - self._warned_at > _STACK_WAIT:
                self._warning = None
                log.warning("%s", headline + "".join(map(self._stack_of, asked)).rstrip())
        patience = self._settings.stall_check_time_seconds
        limit = self._settings.stall_shutdown_time_seconds
        overdue = 0 < limit <= now - since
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
            self._control.send({"show_stacks": True}, late[:_MOST_STACKS])
            self._warning = (f"{waited}. The job goes on waiting.\n", late[:_MOST_STACKS])
        return None

    def _stack_of(self, rank: int) -> str:
        stack = self._stacks.get(rank) or self._held.get(rank) or "It did not answer.\n"
        return f"Rank {rank} is here:\n{textwrap.indent(stack, '  ')}"
