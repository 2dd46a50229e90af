"""One trace for all ranks: each sends its events over the control connection, and rank 0 writes."""

import math
import threading
import time
from collections.abc import Callable, Collection

from roundel._control.plane import ControlPlane, Message
from roundel._log import log
from roundel._tracing.tracefile import Event, TraceFile
from roundel._tracing.tracer import Tracer

_LAST_WORDS = 2.0  # How long rank 0 waits for the others' last events.
_LAST_ROUND = 0.5  # How long another rank waits for its own.
_EVENTS_PER_MESSAGE = 200


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)


class Timeline:
    """`hear` and `flush` run on the watchdog's thread. `near`: rank 0 has the same clock."""

    def __init__(
        self,
        rank: int,
        control: ControlPlane,
        tracer: Tracer,
        near: bool,
        gone: Callable[[], Collection[int]],
        rounds_done: Callable[[], dict[int, int]],
    ) -> None:
        self._rank = rank
        self._control = control
        self._tracer = tracer
        self._near = near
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
            with self._lock:
                self._file = TraceFile(path, resume=resume)
            self._control.send({"timeline": "start", "mark_cycles": mark_cycles})
        self._tracer.record(True, mark_cycles)
        self._ask_the_time()

    def stop(self) -> None:
        """Rank 0's call collects what the others have, and closes the file."""
        self._tracer.record(False)
        self.flush()
        if not self._file:
            return
        self._finished = set()
        self._control.send({"timeline": "stop", "after": list(self._tracer.last_rounds.items())})
        peers = self._control.sockets.keys()
        _wait(lambda: not peers - self._finished - set(self._gone()), _LAST_WORDS)
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None

    def flush(self) -> None:
        with self._lock:
            events = self._tracer.drain()
            if self._rank == 0:
                return self._write(events, 0.0)
            for at in range(0, len(events), _EVENTS_PER_MESSAGE):
                part = events[at : at + _EVENTS_PER_MESSAGE]
                self._control.send(
                    {"timeline": "events", "events": part, "shift": self._shift}, [0]
                )
        if self._tracer.recording:
            self._ask_the_time()

    def _ask_the_time(self) -> None:
        if not self._near:
            self._control.send({"timeline": "time?", "asked": time.time()}, [0])

    def _write(self, events: list[Event], shift: float) -> None:
        with self._lock:
            try:
                if self._file:
                    self._file.append(events, shift)
            except OSError as error:  # A full disk must not end the training.
                log.warning("The timeline stops here: %s", error)
                self._file = None
                self._tracer.record(False)
                self._control.send({"timeline": "stop"})

    def hear(self, peer: int, message: Message) -> None:
        match message["timeline"]:
            case "start":
                self._tracer.record(True, message["mark_cycles"])
                self._ask_the_time()
            case "stop":  # This rank may still be in the round that rank 0 ended on.
                last = dict(message.get("after", ())) if self._tracer.recording else {}
                done = self._rounds_done
                _wait(lambda: all(n > last.get(g, -1) for g, n in done().items()), _LAST_ROUND)
                self.stop()
                self._control.send({"timeline": "finished"}, [0])
            case "finished":
                self._finished.add(peer)
            case "events":
                self._write(message["events"], message["shift"])
            case "time?":
                self._control.send(message | {"timeline": "time", "now": time.time()}, [peer])
            case "time":  # The quickest round trip bounds the error most tightly.
                if (trip := time.time() - message["asked"]) < self._best_trip:
                    self._best_trip = trip
                    self._shift = message["now"] - (message["asked"] + trip / 2)
