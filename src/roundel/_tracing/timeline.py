"""One trace for all ranks: each sends its events over the control plane, and rank 0 writes."""

import errno
import math
import threading
import time
from collections.abc import Callable, Collection

from roundel._control import plane
from roundel._control.plane import ControlPlane, Received
from roundel._log import log
from roundel._rendezvous.polling import attempts
from roundel._rendezvous.ranks import RankTable
from roundel._tracing.tracefile import Event, TraceFile
from roundel._tracing.tracer import Tracer

_LAST_EVENTS_WAIT = 2.0  # For rank 0 to get the others' last events.
_LAST_ROUND_WAIT = 0.5  # For another rank to finish the round that rank 0 stopped after.
_EVENTS_PER_MESSAGE = 200


class Timeline:
    """The watchdog's thread calls `handle` and `flush`. Any thread may `start` and `stop`."""

    def __init__(
        self,
        rank: int,
        rank_table: RankTable,
        control: ControlPlane,
        tracer: Tracer,
        gone: Callable[[], Collection[int]],
        rounds_done: Callable[[], dict[int, int]],
    ) -> None:
        self._rank, self._size = rank, len(rank_table.infos)
        self._shares_clock = 0 in rank_table.neighbours(rank)
        self._control = control
        self._tracer = tracer
        self._gone = gone
        self._rounds_done = rounds_done
        self._file: TraceFile | None = None
        self._lock = threading.RLock()
        self._finished: set[int] = set()
        self._shift, self._best_trip = 0.0, math.inf  # Rank 0's clock less this one.

    def start(self, path: str, mark_cycles: bool, *, resume: bool = False) -> None:
        """Rank 0's call opens the file and starts every rank; another's starts itself early."""
        if self._rank == 0:
            self.stop()
            try:
                self._file = TraceFile(path, resume=resume)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                return self._give_up(path, error)
            self._control.broadcast({"kind": "start trace", "mark_cycles": mark_cycles})
        self._tracer.record(True, mark_cycles)
        self._ask_the_time()

    def stop(self) -> None:
        """Rank 0's call collects what the others have, and closes the file."""
        self._tracer.record(False)
        self.flush()
        if not self._file:
            return
        self._finished = {0}
        self._control.broadcast(
            {"kind": "stop trace", "after": [*self._tracer.last_rounds.items()]}
        )
        for _ in attempts(_LAST_EVENTS_WAIT):
            if len(self._finished.union(self._gone())) == self._size:
                break
        self._write([], 0.0, last=True)

    def flush(self) -> None:
        with self._lock:
            events = self._tracer.drain()
            if self._rank == 0:
                return self._write(events, 0.0)
            for at in range(0, len(events), _EVENTS_PER_MESSAGE):
                part = events[at : at + _EVENTS_PER_MESSAGE]
                self._control.send(0, {"kind": "trace", "events": part, "shift": self._shift})
        if self._tracer.recording:
            self._ask_the_time()

    def _ask_the_time(self) -> None:
        if not self._shares_clock:
            self._control.send(0, {"kind": "time?", "asked": time.time()})

    def _write(self, events: list[Event], shift: float, *, last: bool = False) -> None:
        with self._lock:
            if file := self._file:
                try:
                    file.append(events, shift)
                    if last:
                        self._file = None
                        file.close()
                except OSError as error:
                    self._give_up(file.path, error)

    def _give_up(self, path: str, error: OSError) -> None:
        """A full disk ends the timeline, and not the training."""
        log.warning("The timeline %s stops here: %s.", path, error.strerror)
        self._file = None
        self._tracer.record(False)
        self._control.broadcast({"kind": "stop trace", "after": []})

    def handle(self, event: plane.Event) -> None:
        match event:
            case Received(_, {"kind": "start trace", "mark_cycles": mark_cycles}):
                self._tracer.record(True, mark_cycles)
                self._ask_the_time()
            case Received(0, {"kind": "stop trace", "after": rounds}):
                last = dict(rounds if self._tracer.recording else ())
                for _ in attempts(_LAST_ROUND_WAIT):
                    if all(n > last.get(group, -1) for group, n in self._rounds_done().items()):
                        break
                self.stop()
                self._control.send(0, {"kind": "trace stopped"})
            case Received(rank, {"kind": "trace stopped"}):
                self._finished.add(rank)
            case Received(_, {"kind": "trace", "events": events, "shift": shift}):
                self._write(events, shift)
            case Received(rank, {"kind": "time?", "asked": asked}):
                self._control.send(rank, {"kind": "time", "asked": asked, "now": time.time()})
            case Received(_, {"kind": "time", "asked": asked, "now": now}):
                # The quickest round trip bounds the error most tightly.
                if (trip := time.time() - asked) < self._best_trip:
                    self._best_trip, self._shift = trip, now - (asked + trip / 2)
