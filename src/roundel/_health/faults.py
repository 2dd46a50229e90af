"""Which ranks have gone and why, and what that means for each group of this rank."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from roundel import _exits
from roundel._control.plane import ControlPlane, Disconnected, Event, Received, Silent
from roundel._engine.fault import Fault, peers_left, peers_lost
from roundel._errors import name_ranks
from roundel._rendezvous.polling import attempts
from roundel._rendezvous.ranks import RankTable
from roundel._rendezvous.rendezvous import Rendezvous

POLL = 0.01
_GRACE = 0.15  # For the last operation of a rank that then exited without shutdown().
_EXIT_STATUS_WAIT = 0.6  # For the launcher to say how a rank ended.


@dataclass
class Departure:
    at: float
    fault: Fault | None  # None while it is not known how the rank ended.
    rounds: dict[str, int] | None = None  # If it said that it left: its rounds in each group.
    predecessors: int = 0  # How many ranks it had seen go. The first to go is the cause.


class Faults:
    """Ranks tell each other what they learn, so that all report the same first cause.

    The watchdog's thread calls `handle`. Any thread may read.
    """

    def __init__(
        self, rendezvous: Rendezvous, rank_table: RankTable, control: ControlPlane, timeout: float
    ) -> None:
        self.departures: dict[int, Departure] = {}  # First cause first. Replaced, never changed.
        self.silent: list[int] = []  # The lost ranks whose processes may still exist.
        self._rank = rendezvous.rank
        self._rendezvous = rendezvous
        self._endings = rendezvous.endings
        self._rank_table = rank_table
        self._control = control
        self._timeout = timeout
        self._declared: dict[int | None, Fault] = {}  # For one group, or under None for all.
        self._left_group: dict[int, tuple[int, int]] = {}  # Who left first, and after which round.
        self._lookups: list[threading.Thread] = []
        self._leaving = False

    def handle(self, event: Event) -> None:
        match event:
            case Disconnected(rank) if rank not in self.departures:
                self._record(rank, None)
                lookup = threading.Thread(
                    target=self._look_up_exit, args=[rank], name="roundel-exit", daemon=True
                )
                self._lookups.append(lookup)
                lookup.start()
            case Silent(ranks) if ranks := [r for r in ranks if r not in self.departures]:
                fault = Fault(
                    "lost",
                    f"{self.name(ranks)} gave no sign of life for {self._timeout:g} s: frozen, or "
                    "cut off from the network.\nCheck that host. ROUNDEL_PEER_TIMEOUT sets the "
                    "limit.",
                )
                self.silent += ranks
                for rank in ranks:
                    self._record(rank, fault)
            case Received(_, {"kind": "lost", "ranks": ranks, "fault": fault}):
                for rank in ranks:
                    self._record(rank, Fault(*fault))
            case Received(rank, {"kind": "left job", "how": how, "rounds": rounds, "after": after}):
                fault = self._lost(rank, how) if how else peers_left(f"rank {rank}")
                self._record(rank, fault, rounds, after)
            case Received(rank, {"kind": "left group", "group": number, "rounds": rounds}):
                self._left_group.setdefault(number, (rank, rounds))
            case Received(_, {"kind": "fault", "group": number, "fault": fault}):
                self._declared.setdefault(number, Fault(*fault))

    def _record(
        self, rank: int, fault: Fault | None, rounds: dict[str, int] | None = None, after: int = 0
    ) -> None:
        # When ranks leave together, a refused call can overtake the last words of one of them.
        if rank not in self.departures or (rounds is not None and rank not in self.silent):
            known = self.departures | {rank: Departure(self._control.now, fault, rounds, after)}
            self.departures = dict(sorted(known.items(), key=lambda item: item[1].predecessors))

    def name(self, ranks: Sequence[int]) -> str:
        """As in "rank 3", with the host if the job has several."""
        hosts = ", ".join(dict.fromkeys(self._rank_table.infos[rank].host for rank in ranks))
        return name_ranks(ranks) + (f" (on {hosts})" if len(self._rank_table.hosts) > 1 else "")

    def _lost(self, rank: int, how: str) -> Fault:
        return peers_lost(f"{self.name([rank])} {how}")

    def _look_up_exit(self, rank: int) -> None:
        """Learn how `rank` ended. This has its own thread, since the store may be cut off too."""
        info, how = self._rank_table.infos[rank], None
        for _ in attempts(_EXIT_STATUS_WAIT if self._endings else _GRACE, longest_pause=POLL):
            if rank in self._rank_table.neighbours(self._rank):
                how = _exits.local_ending(info.pid)
            try:
                if not how and self._endings:
                    how = self._rendezvous.ending_of(info.worker)
            except dist.DistError:  # The launcher is gone as well.
                self._endings = None
            if how and (gone := self.departures[rank]).rounds is None:
                gone.fault = self._lost(rank, how)
            if how or self._leaving:
                return

    def unsettled(self) -> bool:
        """Whether a rank went so lately that `fault_for` may change with no further event."""
        now = self._control.now
        return any(now - gone.at < 2 * _EXIT_STATUS_WAIT for gone in self.departures.values())

    def fault_for(self, number: int, ranks: Sequence[int], rounds_done: int) -> Fault | None:
        """What keeps a group from finishing its next round: the first cause, not a consequence."""
        if declared := self._declared.get(None) or self._declared.get(number):
            return declared
        leaver, last_round = self._left_group.get(number, (None, 0))
        if leaver is not None and rounds_done >= last_round:
            return peers_left(f"rank {leaver}")
        for rank, gone in self.departures.items():
            if rank not in ranks:
                continue
            if gone.rounds is None:
                if self._control.now - gone.at < (_GRACE if gone.fault else _EXIT_STATUS_WAIT):
                    return None
                return gone.fault or self._lost(rank, "was killed or crashed")
            if rounds_done >= gone.rounds.get(str(number), last_round):
                return gone.fault
        return None

    def declare(self, number: int | None, fault: Fault) -> None:
        """Fail group `number` on every rank, or with None every group."""
        if number not in self._declared:
            self._declared[number] = fault
            self._control.broadcast({"kind": "fault", "group": number, "fault": fault})

    def leave_group(self, number: int, ranks: Sequence[int], rounds: int) -> None:
        """Tell the other members that they can finish this rank's `rounds`, and no more."""
        if len(ranks) > 1 and number not in self._left_group:  # Only the first to leave matters.
            self._control.broadcast({"kind": "left group", "group": number, "rounds": rounds})

    def leave_job(self, rounds: dict[int, int], how: str | None) -> None:
        """Like `leave_group`, for every group. `how` is None for a plain shutdown."""
        self._leaving = True
        deadline = time.monotonic() + _EXIT_STATUS_WAIT
        for lookup in self._lookups:  # One that returned from PyTorch during the exit would abort.
            lookup.join(deadline - time.monotonic())
        for rank, gone in self.departures.items():
            # If this rank leaves because another died, its peers should blame that one.
            if gone.rounds is None and gone.fault:
                self._control.broadcast({"kind": "lost", "ranks": [rank], "fault": gone.fault})
        self._control.broadcast(
            {"kind": "left job", "how": how, "rounds": rounds, "after": len(self.departures)}
        )
