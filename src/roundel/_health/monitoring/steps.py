"""Counts a rank's training steps, and times some of them."""

import enum
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch

from roundel._health.monitoring.slow_rank import Step, Window, summarise

PERIOD, TIMED = 40, 16  # The last 16 of every 40 steps are a window.
_LEAST_GAP = 0.1  # Seconds between the starts of windows. It bounds the cost for tiny steps.
_MOST_MARKS = 4096  # Of one step. A script may never call step().


class Phase(enum.IntEnum):
    BEFORE = 0
    BACKWARD = 1
    AFTER = 2
    WAITING = 3  # For the gradients of the other ranks.


class _HostClock:
    """Times one thread, less its waits in other collectives and its waits for a free core."""

    def __init__(self, waited: dict[int, float]) -> None:
        waited.setdefault(thread := threading.get_ident(), 0.0)
        queued: Callable[[], bytes] = b"0 0".strip
        try:  # The second number in this file is the nanoseconds spent waiting for a core.
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            queued = functools.partial(os.pread, self._file, 96, 0)
        except OSError:
            self._file = -1
        sources = queued, time.perf_counter, functools.partial(waited.get, thread)
        # It is built from C functions alone, since backward passes call it.
        self.read: Callable[[], Any] = zip(*(iter(s, None) for s in sources), strict=False).__next__

    def __del__(self) -> None:
        if self._file >= 0:
            os.close(self._file)

    def is_ready(self, reading: Any) -> bool:
        return True

    def between(self, first: Any, last: Any) -> tuple[float, float, float]:
        """All the seconds between two readings, the thread's own, and the doubt about those."""
        whole, waited = last[1] - first[1], last[2] - first[2]
        queued = (int(last[0].split()[1]) - int(first[0].split()[1])) / 1e9
        doubt = min(waited, queued) / 2  # The two kinds of wait may have overlapped, or not.
        return whole, whole - waited - queued + doubt, doubt


class _GpuClock:
    """Times a GPU's current stream with events, which are read once the GPU has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def is_ready(self, reading: Any) -> bool:
        return not torch.cuda.is_current_stream_capturing() and reading.query()

    def between(self, first: Any, last: Any) -> tuple[float, float, float]:
        seconds = first.elapsed_time(last) / 1e3
        return seconds, seconds, 0.0


class StepTimer:
    """Serves all optimizers of one group. Without `report` it only counts.

    When a phase begins, its user calls `marks.append((phase, read()))`. That runs no Python
    function on a CPU, and reads nothing in a step that is not timed.
    """

    def __init__(
        self,
        report: Callable[[Window], None] | None = None,
        waited: dict[int, float] | None = None,
    ) -> None:
        self.steps = 0
        self.ended_at: deque[float] = deque(maxlen=20)  # The latest steps, by `time.monotonic`.
        self.latest: Window | None = None
        self.gpu: torch.device | None = None
        self.marks: deque[tuple[Phase, Any]] = deque(maxlen=_MOST_MARKS)
        self.read: Callable[[], Any] = NoneType
        self._report = report
        self._waited = {} if waited is None else waited
        self._stepped: set[int] = set()
        self._clock: _HostClock | _GpuClock | None = None  # Until its window has been reported.
        self._timed: list[list[tuple[Phase, Any]]] = []
        self._began_at = -_LEAST_GAP

    def step(self, optimizer: int = 0) -> None:
        """An optimizer has stepped. Where several take turns, all the turns make one step."""
        if self._stepped and optimizer not in self._stepped:
            self._stepped.add(optimizer)
            return self.marks.append((Phase.BEFORE, self.read()))
        self._stepped = {optimizer}
        self.steps += 1
        self.ended_at.append(now := time.monotonic())
        place, mark = self.steps % PERIOD, (Phase.BEFORE, self.read())
        if self.read is not NoneType:
            marks = [*self.marks, mark]
            if len(marks) <= _MOST_MARKS and all(reading for _, reading in marks):
                self._timed.append(marks)
            if place == 0:
                self.read = NoneType
        if self._clock and self.read is NoneType:
            self._finish_window(self._clock)
        elif place == PERIOD - TIMED and self._report and now - self._began_at >= _LEAST_GAP:
            self._clock = _GpuClock(self.gpu) if self.gpu else _HostClock(self._waited)
            self._began_at, self.read = now, self._clock.read
            mark = Phase.BEFORE, self.read()
        self.marks.clear()
        self.marks.append(mark)

    def _finish_window(self, clock: _HostClock | _GpuClock) -> None:
        newest_first = (reading for marks in self._timed[::-1] for _, reading in marks[::-1])
        if not all(map(clock.is_ready, newest_first)):
            return
        timed, self._timed, self._clock = self._timed, [], None
        steps = []
        for marks in timed:
            phases, whole, doubt = [0.0] * len(Phase), 0.0, 0.0
            for (phase, first), (_, last) in itertools.pairwise(marks):
                seconds, own, unsure = clock.between(first, last)
                phases[phase] += own
                whole += seconds
                doubt += unsure * (phase is not Phase.WAITING)
            steps.append(Step(phases[0], phases[1], phases[2], whole, doubt))
        if self._report and len(steps) > TIMED // 2:
            self.latest = summarise(steps)
            self._report(self.latest)
