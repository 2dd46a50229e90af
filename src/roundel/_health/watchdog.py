"""The thread that reads the control plane, and aborts the groups that can go no further."""

import threading

from roundel import _descriptors
from roundel._control.mailbox import Mailbox
from roundel._control.plane import ControlPlane
from roundel._engine.engine import Engine
from roundel._engine.fault import Failure, Fault
from roundel._health.faults import POLL, Faults
from roundel._health.forming import Watched
from roundel._health.monitoring.monitoring import Monitoring
from roundel._health.pauses import Pauses
from roundel._health.recalls import Recalls
from roundel._health.stalls import Stalls
from roundel._log import log
from roundel._rendezvous.polling import attempts
from roundel._rendezvous.ranks import RankTable
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings
from roundel._tracing.timeline import Timeline
from roundel._tracing.tracefile import was_begun
from roundel._tracing.tracer import Tracer

_TICK = 0.25
_CAUSE_WAIT = 1.5  # For the control plane to say why a data connection broke.


class Watchdog:
    """Each of its parts is shown every event, and handles the kinds that are its own."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        rank_table: RankTable,
        control: ControlPlane,
        settings: Settings,
    ) -> None:
        self._rank = rank = rendezvous.rank
        self._control = control
        self.submitters: dict[int, int] = {}
        self.groups: dict[int, Watched] = {}  # Replaced, never changed, so it is read unlocked.
        self._changing = threading.Lock()
        self.faults = Faults(rendezvous, rank_table, control, settings.peer_timeout)
        self._stalls = Stalls(rank, rendezvous.size, control, settings, self.submitters)
        self.mailbox = Mailbox(control)
        self.tracer = Tracer(rank, settings)
        self.timeline = Timeline(
            rank, rank_table, control, self.tracer, lambda: self.mailbox.gone, self._rounds
        )
        if settings.timeline and settings.timeline != "DYNAMIC":
            resume = rendezvous.continues or was_begun(settings.timeline)
            self.timeline.start(settings.timeline, settings.timeline_mark_cycles, resume=resume)
        self.monitoring = Monitoring(rank, rank_table, control, lambda: self.groups)
        self.recalls = Recalls(control, lambda: self.groups)
        self.pauses = Pauses(rank, rendezvous.size, control)
        self.waited = self.monitoring.waited
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="roundel-watchdog", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:  # Without a watchdog, the next fault would be a hang.
            log.exception("The watchdog failed.")
            advice = f"\n{_descriptors.advice()}" * _descriptors.ran_out(error)
            fault = Fault("broken", f"rank {self._rank}'s watchdog raised {error!r}.{advice}")
            self.faults.declare(None, fault)
            self._abort_failed_groups()
        finally:
            self.pauses.give_up()

    def _watch(self) -> None:
        reviewed_at = 0.0
        while not self._stopping:
            for event in self._control.events(POLL if self.faults.unsettled() else _TICK):
                for part in (
                    self.faults,
                    self._stalls,
                    self.mailbox,
                    self.timeline,
                    self.monitoring,
                    self.recalls,
                    self.pauses,
                ):
                    part.handle(event)
            if self._control.now - reviewed_at >= _TICK * 0.8:
                reviewed_at = self._control.now
                self.timeline.flush()
                self.monitoring.review()
                self.pauses.review()
                if fault := self._stalls.review(self.groups, self.faults.departures):
                    self.faults.declare(None, fault)
            self._abort_failed_groups()

    def _abort_failed_groups(self) -> None:
        for group in self.groups.values():
            if fault := self.faults.fault_for(group.number, group.ranks, group.rounds_done):
                group.abort(fault)

    def explain(self, engine: Engine, error: BaseException) -> Fault:
        """Find out why a round raised `error`, and see that the other ranks learn it too."""
        who = self.faults.name([self._rank])
        fault = Fault("broken", f"{who} raised {error!r} in the middle of an operation.")
        if isinstance(error, ConnectionError):
            for _ in attempts(
                0 if _descriptors.ran_out(error) else _CAUSE_WAIT, longest_pause=POLL
            ):
                if cause := engine.fault or self.faults.fault_for(
                    engine.number, engine.ranks, 2**63
                ):
                    return cause
            fault = Fault("lost", f"{who} lost a connection: {error}")
        if isinstance(error, Failure):
            fault = error.fault
        self.faults.declare(engine.number, fault)
        return fault

    def add_group(self, group: Watched) -> None:
        with self._changing:
            self.groups = self.groups | {group.number: group}

    def remove_group(self, group: Watched) -> None:
        with self._changing:
            self.groups = {n: other for n, other in self.groups.items() if other is not group}
        self.faults.leave_group(group.number, group.ranks, group.rounds_done)

    def _rounds(self) -> dict[int, int]:
        return {number: group.rounds_done for number, group in self.groups.items()}

    def stop(self, how: str | None) -> None:
        """Tell the peers that this rank leaves, and `how` if it is not a plain shutdown."""
        self.timeline.stop()
        self._stopping = True
        self._control.interrupt()
        self._thread.join()
        self.monitoring.close()
        self.faults.leave_job(self._rounds(), how)
