"""Counts a rank's training steps, and times some of them."""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch

from roundel._health.monitoring.slow_rank import Step, Window, summarise

PERIOD, TIMED = 40, 16  # The last 16 of every 40 steps are a window.
# Tiny steps would pay too much, so after the first steps windows begin this many seconds apart.
_LEAST_GAP, _FIRST_STEPS = 0.16, 200
_CROWDING = 0.2  # A thread that takes turns on its core may compute this much more slowly.
_MOST_MARKS = 2**14  # Of one window. A script may never call step().


_Times = tuple[float, float, float, float]
"""Seconds since some origin: in all, in other collectives, waiting for a core, and on a core."""


class Phase:
    """The parts of a step. They are no enum, whose members take ten times as long to look up."""

    BEFORE, BACKWARD, AFTER = range(3)
    WAITING = 3  # For the gradients of the other ranks.
    NEXT_STEP = 4  # As BEFORE, at the beginning of a step.


class _HostClock:
    """Times one thread, its waits in other collectives, and its waits for a free core."""

    def __init__(self, waited: dict[int, float]) -> None:
        waited.setdefault(thread := threading.get_ident(), 0.0)
        queued: Callable[[], bytes] = functools.partial(bytes, b"0 0")
        try:  # It begins with the nanoseconds spent on a core, and those spent waiting for one.
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            queued = functools.partial(os.pread, self._file, 96, 0)
        except OSError:
            self._file = -1
        sources = queued, time.perf_counter, functools.partial(waited.get, thread)
        # It is built from C functions alone, since backward passes call it.
        self.read: Callable[[], Any] = zip(*(iter(s, None) for s in sources), strict=False).__next__

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._file >= 0:
            close(self._file)  # At exit, this module's globals may be gone.

    def times(self, readings: Sequence[Any]) -> list[_Times] | None:
        split = ((now, waited, line.split()) for line, now, waited in readings)
        return [(now, waited, int(ns[1]) / 1e9, int(ns[0]) / 1e9) for now, waited, ns in split]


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

    def times(self, events: Sequence[Any]) -> list[_Times] | None:
        """None while the GPU has not passed them all."""
        if torch.cuda.is_current_stream_capturing() or not all(e.query() for e in events[::-1]):
            return None
        return [(events[0].elapsed_time(event) / 1e3, 0.0, 0.0, 0.0) for event in events]


def _steps(phases: Sequence[int], times: Sequence[_Times]) -> list[Step]:
    """Add up the spans between marks. The first and the last mark each begin a step."""
    steps, own, doubt, began = [], [0.0] * 3, 0.0, times[0][0]
    all_queued = all_ran = 0.0
    for phase, following, first, last in zip(phases, phases[1:], times, times[1:], strict=False):
        if phase != Phase.WAITING:
            waited, queued = last[1] - first[1], last[2] - first[2]
            unsure = waited and min(waited, queued) / 2  # They may have overlapped, or not.
            index = Phase.BEFORE if phase == Phase.NEXT_STEP else phase
            own[index] += last[0] - first[0] - waited - queued + unsure
            doubt += unsure
            all_queued += queued
            all_ran += last[3] - first[3]
        if following == Phase.NEXT_STEP:
            steps.append(Step(own[0], own[1], own[2], last[0] - began, doubt))
            own, doubt, began = [0.0] * 3, 0.0, last[0]
    crowding = _CROWDING * min(all_queued, all_ran) / len(steps)
    return [Step(*step[:4], step.doubt + crowding) for step in steps]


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
        self.marks: deque[tuple[int, Any]] = deque(maxlen=_MOST_MARKS)
        self.read: Callable[[], Any] = NoneType
        self._report = report
        self._waited = {} if waited is None else waited
        self._stepped: set[int] = set()
        self._clock: _HostClock | _GpuClock | None = None  # Until its window has been reported.
        self._window: list[tuple[int, Any]] = []  # The marks of a window that has ended.
        self._began_at = 0.0

    def step(self, optimizer: int = 0) -> None:
        """An optimizer has stepped. Where several take turns, all the turns make one step."""
        if self._stepped and optimizer not in self._stepped:
            self._stepped.add(optimizer)
            return self.marks.append((Phase.BEFORE, self.read()))
        self._stepped = {optimizer}
        self.steps += 1
        self.ended_at.append(now := time.monotonic())
        place = self.steps % PERIOD
        if self.read is not NoneType:
            self.marks.append((Phase.NEXT_STEP, self.read()))
            if place:
                return
            self._window, self.read = list(self.marks), NoneType
        self.marks.clear()
        if self._clock:
            self._report_window(self._clock)
        elif place == PERIOD - TIMED and self._report:
            if self.steps > _FIRST_STEPS and now - self._began_at < _LEAST_GAP:
                return
            self._clock = _GpuClock(self.gpu) if self.gpu else _HostClock(self._waited)
            self._began_at, self.read = now, self._clock.read
            self.marks.append((Phase.NEXT_STEP, self.read()))

    def _report_window(self, clock: _HostClock | _GpuClock) -> None:
        phases, readings = zip(*self._window, strict=True)
        if self._report and len(readings) < _MOST_MARKS and all(readings):
            if (times := clock.times(readings)) is None:
                return  # The next step tries again.
            self.latest = summarise(_steps(phases, times))
            self._report(self.latest)
        self._window, self._clock = [], None
