"""Shows operations to those who watch: the timeline, `torch.profiler`, and Nsight through NVTX.

The engine calls this only while `active()`, so it costs one test when nobody watches.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

import torch
from torch.autograd import profiler

from roundel._engine.request import Request
from roundel._settings import Settings
from roundel._tracing.tracefile import Event

_FIRST_TRACK = 1000  # Tracks below this one are threads that wait.


class Tracer:
    def __init__(self, rank: int, settings: Settings) -> None:
        # An NVTX tool attaches through this variable; without it a range would go nowhere.
        attached = "NVTX_INJECTION64_PATH" in os.environ and torch.version.cuda is not None
        self._nvtx = attached and not settings.disable_nvtx_ranges
        self.watched = self._nvtx
        self.recording = False
        self.last_rounds: dict[int, int] = {}  # By group, the last in which it recorded a run.
        self._rank = rank
        self._mark_cycles = False
        self._events: deque[Event] = deque()
        self._lock = threading.Lock()
        self._submitted: dict[int, float] = {}
        self._next_names: dict[int, tuple[str, int]] = {}  # A name and a step, by thread, ...
        self._names: dict[int, tuple[str, int]] = {}  # ... and then by request.
        self._tracks: list[float] = []  # When each track of operations is free again.
        self._threads: dict[int, int] = {}

    def active(self) -> bool:
        return self.watched or profiler._is_profiler_enabled

    def record(self, on: bool, mark_cycles: bool = False) -> None:
        with self._lock:
            if on and not self.recording:
                self._submitted, self._tracks, self._threads = {}, [], {}
                self._next_names, self._names = {}, {}
                self._name("process_name", 0, f"rank {self._rank}")
            self.recording, self.watched, self._mark_cycles = on, on or self._nvtx, mark_cycles

    def drain(self) -> list[Event]:
        return [self._events.popleft() for _ in range(len(self._events))]

    @contextlib.contextmanager
    def _range(self, text: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if profiler._is_profiler_enabled:
                stack.enter_context(profiler.record_function(text))
            if self._nvtx:
                stack.enter_context(torch.cuda.nvtx.range("{}", text))
            yield

    def name_next(self, name: str, step: int) -> None:
        """Give this thread's next operation a name and a step, in the timeline alone."""
        self._next_names[threading.get_ident()] = name, step

    def submitted(self, request: Request) -> None:
        if self.recording:
            self._submitted[id(request)] = time.time()
            if named := self._next_names.pop(threading.get_ident(), None):
                self._names[id(request)] = named
        with self._range(f"roundel::submit {request.label}"):
            pass

    @contextlib.contextmanager
    def waiting(self, request: Request) -> Iterator[None]:
        began, title = time.time(), self._title(request)
        try:
            with self._range(f"roundel::wait {request.label}"):
                yield
        finally:
            if self.recording:
                with self._lock:
                    thread = threading.current_thread()
                    if (track := self._threads.get(id(thread))) is None:
                        track = self._threads[id(thread)] = len(self._threads) + 1
                        self._name("thread_name", track, f"{thread.name} waits")
                    self._span("WAIT", track, began, time.time(), {"for": title})

    @contextlib.contextmanager
    def running(self, batch: list[Request], group: int, round_: int) -> Iterator[None]:
        began = time.time()
        more = f" and {len(batch) - 1} more" if len(batch) > 1 else ""
        with self._range(f"roundel::{batch[0].label}{more}"):
            yield
        if self.recording:
            with self._lock:
                self.last_rounds = self.last_rounds | {group: round_}
                self._note_run(batch, f"{group}/{round_}", began, time.time())

    def forget(self, requests: list[Request]) -> None:
        for request in requests:
            self._submitted.pop(id(request), None)
            self._names.pop(id(request), None)

    def _note_run(self, batch: list[Request], round_: str, began: float, ended: float) -> None:
        if self._mark_cycles:
            self._events.append(
                {"name": "CYCLE_START", "ph": "i", "s": "p", "pid": self._rank, "ts": began}
            )
        sizes = [sum(x.nbytes for x in request.outputs) for request in batch]
        for request, size in zip(batch, sizes, strict=True):
            if (submitted := self._submitted.pop(id(request), None)) is None:
                continue  # A stand-in, or submitted before the recording began.
            index = next((i for i, free in enumerate(self._tracks) if free <= submitted), None)
            if index is None:
                index = len(self._tracks)
                self._tracks.append(ended)
                self._name("thread_name", _FIRST_TRACK + index, "operations")
            self._tracks[index], track = ended, _FIRST_TRACK + index
            share = size / sum(sizes) if any(sizes) else 1 / len(batch)
            about = {
                "id": f"{round_}/{request.key:x}",  # The same on every rank.
                "bytes": size,
                "transfer_us": round((ended - began) * share * 1e6, 1),  # Of a fused pass.
                "context": request.context or {},
            }
            if labels := request.spec.labels:
                weights = [x.nbytes for x in request.outputs]
                about["tensors"] = dict(zip(labels, weights, strict=False))
            kind = request.spec.kind.upper()
            title = self._title(request)
            if named := self._names.pop(id(request), None):
                about["context"] = {"step": named[1]}
            self._span(title, track, submitted, ended, about)
            self._span(f"NEGOTIATE_{kind}", track, submitted, began)
            self._span(kind, track, began, ended)

    def _span(
        self, name: str, track: int, began: float, ended: float, about: object = None
    ) -> None:
        event = {"name": name, "ph": "X", "pid": self._rank, "tid": track}
        self._events.append(event | {"ts": began, "dur": ended - began, "args": about or {}})

    def _name(self, what: str, track: int, name: str) -> None:
        self._events.append(
            {"name": what, "ph": "M", "pid": self._rank, "tid": track, "args": {"name": name}}
        )

    def _title(self, request: Request) -> str:
        name, _ = self._names.get(id(request), (request.name, 0))
        return f"{request.spec.kind}.{'noname' if name is None else name}"
