"""Collectives in CUDA graphs.

The ranks agree on a collective when it is captured, and it then runs at every replay without the
engine. So the replay itself becomes an operation that they agree on. That turns a different graph,
a missing replay or a lost peer into the usual error, where NCCL would hang or mix up the data.

PyTorch has no hooks for this. The first collective that is captured therefore wraps two methods of
`torch.cuda.CUDAGraph`. They change nothing for a graph without collectives.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from roundel._engine.request import Request, Spec
from roundel._errors import RoundelError

_REPLAY = Spec("graph_replay")


class Queue(Protocol):
    """What is needed of a group's engine."""

    number: int

    def call(self, request: Request) -> None: ...

    def wait(self, request: Request) -> None: ...

    def unfinished(self) -> list[Request]: ...


class Capture:
    """One group's operations in one graph. `stream` is one that takes no part in the capture."""

    def __init__(self, queue: Queue, stream: torch.cuda.Stream) -> None:
        self.queue = queue
        self.ended = False
        self._stream = stream
        self._tables: list[Tensor] = []
        self._unwaited: list[Request] = []
        self._error: BaseException | None = None
        self._first, self._count = "", 0

    def submitted(self, request: Request) -> None:
        self._unwaited = [r for r in self._unwaited if r.fence and r.fence.held] + [request]

    def ran(self, request: Request, number: int) -> None:
        """`number` counts the group's captured operations, and is the same on every rank."""
        self._first = self._first or f"number {number}, {request.label}"
        self._count += 1

    def upload(self, table: Tensor) -> Tensor:
        """See `Packer.for_graph`."""
        with torch.cuda.stream(self._stream):
            self._tables.append(table.to(self._stream.device))
        return self._tables[-1]

    def end(self) -> None:
        """A capture must not end before the streams that it has branched into have rejoined it."""
        unwaited, self._unwaited = self._unwaited, []
        for request in unwaited:
            try:
                if request.error or request in self.queue.unfinished():
                    self.queue.wait(request)
            except RoundelError as error:
                self._error = error
            if request.fence and request.fence.held:
                request.fence.follow(request)
        self.ended = True

    def replay(self, launch: Callable[[], None]) -> None:
        if self._error:
            raise RoundelError(f"This CUDA graph lacks an operation that failed: {self._error}")
        graph = f"{self._count} captured operations, from {self._first}"
        request = Request(_REPLAY, context={"the graph": graph})
        request.on_gpu, request.launch = True, launch
        self.queue.call(request)
        assert request.fence
        request.fence.follow(request)


_in_progress: dict[Queue, Capture] = {}  # PyTorch captures one graph at a time.
_captures: "weakref.WeakKeyDictionary[Any, list[Capture]]" = weakref.WeakKeyDictionary()


def capture_of(queue: Queue, stream: torch.cuda.Stream) -> Capture:
    """The group's part of the capture that is in progress."""
    _wrap_graphs()
    return _in_progress.setdefault(queue, Capture(queue, stream))


def free_graphs(queue: Queue) -> None:
    """NCCL keeps a communicator for as long as a graph refers to it."""
    for graph, captures in list(_captures.items()):
        if any(capture.queue is queue for capture in captures):
            graph.reset()


@functools.cache
def _wrap_graphs() -> None:
    graphs: Any = torch.cuda.CUDAGraph
    plain_end, plain_replay = graphs.capture_end, graphs.replay

    @functools.wraps(plain_end)
    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        # All ranks take their groups in one order, so that a replay cannot deadlock.
        captures = _captures[graph] = sorted(_in_progress.values(), key=lambda c: c.queue.number)
        _in_progress.clear()
        try:
            for capture in captures:
                capture.end()
        finally:
            plain_end(graph)

    @functools.wraps(plain_replay)
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        if not (captures := _captures.get(graph)):
            return plain_replay(graph)
        for capture in captures[:-1]:
            capture.replay(lambda: None)
        captures[-1].replay(functools.partial(plain_replay, graph))

    graphs.capture_end, graphs.replay = capture_end, replay
