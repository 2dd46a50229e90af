"""The thread that notices lost peers and deadlocks, and ends the waits that they would prolong."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from roundel import _exits
from roundel._control.plane import ControlPlane, Message
from roundel._engine.engine import Engine
from roundel._engine.fault import Fault, peers_left, peers_lost
from roundel._errors import name_ranks
from roundel._health import heartbeat
from roundel._health.forming import Watched
from roundel._health.stalls import Stalls
from roundel._log import log
from roundel._rendezvous.ranks import RankTable
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings
from roundel._tracing.timeline import Timeline
from roundel._tracing.tracefile import was_begun
from roundel._tracing.tracer import Tracer

_TICK = 0.25
_BUSY_TICK = 0.01  # While a loss is being looked into.
_GRACE = 0.15  # For the last operation of a rank that then exited without shutdown().
_EXIT_STATUS_WAIT = 0.6  # For the launcher to say how a rank ended.
_EXPLANATION = 1.5  # For the control connection to account for a broken link.


@dataclass
class Loss:
    at: float
    fault: Fault | None  # None while it is not known how the rank ended.
    rounds: dict[str, int] | None = None  # If it left cleanly: its rounds in each group, ...
    predecessors: int = 0  # ... and how many ranks it had seen go. The first to go is the cause.


class Watchdog:
    def __init__(
        self,
        rendezvous: Rendezvous,
        rank_table: RankTable,
        control: ControlPlane,
        settings: Settings,
    ) -> None:
        rank = rendezvous.rank
        self.silent: list[int] = []  # Lost, but perhaps still running.
        self.submitters: dict[int, int] = {}
        self.engines: dict[int, Watched] = {}  # Replaced, never changed in place.
        self._changing = threading.Lock()
        self.losses: dict[int, Loss] = {}  # First cause first. Likewise replaced.
        self._rank = rank
        self._rank_table = rank_table
        self._control = control
        self._endings = rendezvous.endings
        self._timeout = settings.peer_timeout
        self._beat = min(self._timeout / 8, max(1.0, len(rank_table.infos) / 128))
        self._stalls = Stalls(rank, len(rank_table.infos), control, settings, self.submitters)
        # This clock stands still while the process does, so that being suspended, or holding the
        # GIL, is never held against a peer.
        self._now = 0.0
        self._heard = dict.fromkeys(control.sockets, 0.0)
        self._verdicts: dict[int | None, Fault] = {}  # For one group, or under None for all.
        self.tracer = Tracer(rank, settings)
        near = 0 in rank_table.neighbours(rank)
        self.timeline = Timeline(
            rank, control, self.tracer, near, lambda: self.losses, self._rounds
        )
        if settings.timeline and settings.timeline != "DYNAMIC":
            resume = rendezvous.continues or was_begun(settings.timeline)
            try:
                self.timeline.start(settings.timeline, settings.timeline_mark_cycles, resume=resume)
            except OSError:
                control.close()
                raise
        self._retired: dict[int, tuple[int, int]] = {}  # Who left a group first, after which round.
        self._stopping = False
        self._inquiries: list[threading.Thread] = []
        self._heartbeat = heartbeat.Heartbeat(
            control, self._beat, settings.stall_check_time_seconds / 2
        )
        self._thread = threading.Thread(target=self._run, name="roundel-watchdog", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:  # Unwatched, the next fault would be a hang.
            log.exception("The watchdog failed.")
            self._declare(None, Fault("broken", f"rank {self._rank}'s watchdog raised {error!r}."))
            for engine in self.engines.values():
                engine.abort(self._verdicts[None])

    def _watch(self) -> None:
        last, reviewed = time.monotonic(), 0.0
        while not self._stopping:
            busy = any(self._now - loss.at < 2 * _EXIT_STATUS_WAIT for loss in self.losses.values())
            for peer, message in self._control.receive(_BUSY_TICK if busy else _TICK):
                self._hear(peer, message)
            before, last = last, time.monotonic()
            self._now += min(last - before, 2 * _TICK)
            if self._now - reviewed >= _TICK * 0.8:
                reviewed = self._now
                self._heartbeat.tick()
                self.timeline.flush()
                self._control.flush()
                self._find_silent()
                if fault := self._stalls.review(self.engines, self.losses, self._now):
                    self._declare(None, fault)
            for engine in self.engines.values():
                if fault := self.fault_for(engine.number, engine.ranks, engine.rounds_done):
                    engine.abort(fault)

    def _hear(self, peer: int, message: Message | None) -> None:
        if message is None:
            if peer not in self.losses:
                self._record(peer, None)
                inquiry = threading.Thread(
                    target=self._inquire, args=[peer], name="roundel-inquiry", daemon=True
                )
                self._inquiries.append(inquiry)
                inquiry.start()
            return
        self._heard[peer] = self._now
        if "leaving" in message:
            how = message["how"]
            fault = peers_lost(f"{self._who([peer])} {how}") if how else peers_left(f"rank {peer}")
            self._record(peer, fault, message["leaving"], message["after"])
        elif "lost" in message:  # Second-hand, and ahead of the news that the teller leaves.
            for rank in message["lost"]:
                self._record(rank, Fault(*message["fault"]))
        elif "verdict" in message:
            self._verdicts.setdefault(message["verdict"], Fault(*message["fault"]))
        elif "timeline" in message:
            self.timeline.hear(peer, message)
        elif "debugged" in message:
            if message["debugged"] != self._rank:
                self._heard[message["debugged"]] = self._now
        elif "retired" in message:
            self._retired.setdefault(message["retired"], (peer, message["rounds"]))
        else:
            self._stalls.hear(peer, message, self._now)

    def _record(
        self,
        rank: int,
        fault: Fault | None,
        rounds: dict[str, int] | None = None,
        predecessors: int = 0,
    ) -> None:
        if rank not in self.losses:
            losses = self.losses | {rank: Loss(self._now, fault, rounds, predecessors)}
            self.losses = dict(sorted(losses.items(), key=lambda item: item[1].predecessors))

    def _who(self, ranks: Sequence[int]) -> str:
        hosts = ", ".join(dict.fromkeys(self._rank_table.infos[rank].host for rank in ranks))
        return name_ranks(ranks) + (f" (on {hosts})" if len(self._rank_table.hosts) > 1 else "")

    def _inquire(self, peer: int) -> None:
        """Learn how `peer` ended. On a thread of its own, since the store may be cut off too."""
        info, how = self._rank_table.infos[peer], None
        deadline = time.monotonic() + (_EXIT_STATUS_WAIT if self._endings else _GRACE)
        while not how and not self._stopping and time.monotonic() < deadline:
            if peer in self._rank_table.neighbours(self._rank):
                how = _exits.local_ending(info.pid)
            try:
                if not how and (endings := self._endings) and endings.check([info.worker]):
                    how = endings.get(info.worker).decode(errors="replace")
            except dist.DistError:  # The launcher is gone as well.
                self._endings = None
            time.sleep(_BUSY_TICK * (not how))
        if how:
            self.losses[peer].fault = peers_lost(f"{self._who([peer])} {how}")

    def _find_silent(self) -> None:
        silence = {p: self._now - at for p, at in self._heard.items() if p not in self.losses}
        for peer in [p for p, quiet in silence.items() if quiet > self._timeout / 2]:
            near = peer in self._rank_table.neighbours(self._rank)
            if near and _exits.is_being_debugged(self._rank_table.infos[peer].pid):
                self._heard[peer] = self._now
                self._control.send({"debugged": peer})
                del silence[peer]
        if any(quiet > self._timeout + self._beat for quiet in silence.values()):
            # The ranks of a host that is cut off fall silent within a beat of each other.
            silent = [p for p, quiet in silence.items() if quiet > self._timeout - self._beat]
            fault = Fault(
                "lost",
                f"{self._who(silent)} gave no sign of life for {self._timeout:g} s: frozen, or "
                "cut off from the network.\nCheck that host. ROUNDEL_PEER_TIMEOUT sets the limit.",
            )
            self.silent += silent
            self._control.send({"lost": silent, "fault": fault})
            for peer in silent:
                self._record(peer, fault)

    def _declare(self, number: int | None, fault: Fault) -> None:
        if number not in self._verdicts:
            self._verdicts[number] = fault
            self._control.send({"verdict": number, "fault": fault})

    def fault_for(self, number: int, ranks: Sequence[int], rounds_done: int) -> Fault | None:
        """What keeps a group from finishing its next round: the first cause, not a consequence."""
        if verdict := self._verdicts.get(None) or self._verdicts.get(number):
            return verdict
        leaver, last_round = self._retired.get(number, (None, 0))
        if leaver is not None and rounds_done >= last_round:
            return peers_left(f"rank {leaver}")
        losses = {rank: loss for rank, loss in self.losses.items() if rank in ranks}
        for rank, loss in losses.items():
            if loss.rounds is not None:
                if rounds_done >= loss.rounds.get(str(number), last_round):
                    return loss.fault
            elif self._now - loss.at < (_GRACE if loss.fault else _EXIT_STATUS_WAIT):
                return None
            else:
                return loss.fault or peers_lost(f"{self._who([rank])} was killed or crashed")
        return None

    def explain(self, engine: Engine, error: BaseException) -> Fault:
        deadline = time.monotonic() + _EXPLANATION
        while isinstance(error, ConnectionError) and time.monotonic() < deadline:
            if fault := engine.fault or self.fault_for(engine.number, engine.ranks, 2**63):
                return fault
            time.sleep(_BUSY_TICK)
        who = self._who([self._rank])
        if isinstance(error, ConnectionError):
            fault = Fault("lost", f"{who} lost a connection: {error}")
        else:
            fault = Fault("broken", f"{who} raised {error!r} in the middle of an operation.")
        self._declare(engine.number, fault)
        return fault

    def adopt(self, group: Watched) -> None:
        with self._changing:
            self.engines = self.engines | {group.number: group}

    def retire(self, group: Watched) -> None:
        """This rank has left the group: peers can finish its rounds, and no more."""
        with self._changing:
            self.engines = {n: e for n, e in self.engines.items() if e is not group}
        self._control.send(
            {"retired": group.number, "rounds": group.rounds_done},
            set(group.ranks) - {self._rank},
        )

    def _rounds(self) -> dict[int, int]:
        return {number: engine.rounds_done for number, engine in self.engines.items()}

    def stop(self, how: str | None) -> None:
        """Tell the peers that this rank leaves, and `how` if it is not a plain shutdown."""
        self.timeline.stop()
        self._stopping = True
        self._control.wake()
        self._thread.join()
        deadline = time.monotonic() + _EXIT_STATUS_WAIT
        for inquiry in self._inquiries:  # One that left PyTorch during the exit would abort it.
            inquiry.join(deadline - time.monotonic())
        self._heartbeat.stop()
        for rank, loss in self.losses.items():
            # If this rank leaves because another died, its peers should blame that one.
            if loss.rounds is None and loss.fault:
                self._control.send({"lost": [rank], "fault": loss.fault})
        self._control.send({"leaving": self._rounds(), "how": how, "after": len(self.losses)})
        for _ in self._control.receive(0):  # Unread data would turn the close into a reset.
            pass
        self._control.close()
