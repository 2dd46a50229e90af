"""A group's own CUDA stream, and how its work is ordered against the caller's.

An operation starts after what the caller's current stream held when it was submitted. Waiting
for it puts the stream that is current then behind it. The host waits for neither.
"""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel._engine.cuda import graphs
from roundel._engine.cuda.connection import Connection, Group, Routes
from roundel._engine.cuda.device import RankDevice, current_stream, using
from roundel._engine.request import CAPTURING, DETERMINISTIC, Request
from roundel._log import log
from roundel._transport.base import HostTransport, Transport
from roundel._transport.cuda import driver
from roundel._transport.cuda.route import DeviceRoute

# The stream of the last launch on each GPU, and apart from that, of the last one captured there.
_last_launch: dict[tuple[int, bool], torch.cuda.Stream] = {}


class Fence:
    """The events around one request. Made on the thread that submits it."""

    capture: graphs.Capture | None = None

    def __init__(
        self,
        request: Request,
        device: torch.device,
        on_other_gpu: bool,
        spare: torch.cuda.Event | None = None,
    ) -> None:
        self.device = device
        # Tensors on the rank's other GPUs take part through copies on this one.
        self._originals: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None
        if on_other_gpu:
            self._originals = request.inputs, request.outputs
            tensors = {id(t): t for t in (*request.inputs, *request.outputs)}
            near = {key: t.to(device) if t.is_cuda else t for key, t in tensors.items()}
            request.inputs = [near[id(t)] for t in request.inputs]
            request.outputs = [near[id(t)] for t in request.outputs]
        self._engine_allocates = not request.outputs
        self._origin = current_stream(device.index)
        self.ready = self._origin.record_event(spare)
        self.done: torch.cuda.Event | None = None
        # The allocator knows nothing of the group's stream, so these must outlive its work.
        self.held: tuple[Sequence[Tensor], ...] = (request.inputs, request.outputs)

    def follow(self, request: Request) -> None:
        """Put the current stream behind the request, which has been queued or has failed."""
        if self.done is None or (self.capture and self.capture.ended):
            return
        stream = current_stream(self.device.index)
        stream.wait_event(self.done)
        # Freed memory is reused in the order of the stream that it was allocated on. Telling the
        # allocator of another costs an event for each tensor, so it is done only where needed.
        foreign = [*request.outputs] if self._engine_allocates else []
        if stream != self._origin:
            foreign = [*request.inputs, *request.outputs]
        for tensor in foreign:
            if tensor.device == self.device:
                tensor.record_stream(stream)
        self.held = ()
        if self._originals and not request.error:
            (inputs, outputs), self._originals = self._originals, None
            if self._engine_allocates:
                pairs = zip(request.outputs, inputs, strict=True)
                request.outputs = [result.to(source.device) for result, source in pairs]
            with torch.inference_mode():
                for output, result in zip(outputs, request.outputs, strict=False):
                    output.copy_(result)


class CommunicationStream:
    """Nothing here touches CUDA until the group's first operation on a CUDA tensor."""

    def __init__(
        self, rank_device: RankDevice, group: Group, engine: Callable[[], graphs.Queue]
    ) -> None:
        self.rank_device = rank_device
        self.connection: Connection | None = None
        self._group = group
        self._engine = engine
        self._always_ordered = group.settings.gpu_algorithm == "ordered"
        self._stream: torch.cuda.Stream | None = None
        # Captured operations have a stream apart, since a capture takes in all work on a stream.
        self._capture_stream: torch.cuda.Stream | None = None
        self._captured = 0
        self._unfinished: deque[Fence] = deque()
        self._spare_events: deque[torch.cuda.Event] = deque(maxlen=64)
        self._aborted = False

    @property
    def is_prompt(self) -> bool:
        """Whether the transport is built, and queues an operation without waiting for anything."""
        return self.connection is not None and self.connection.is_prompt

    def may_fuse(self, request: Request) -> bool:
        """Timing decides what is fused, so that must not change the bits of a result."""
        if CAPTURING in request.modes:
            return False
        if not request.spec.op or self._always_ordered or DETERMINISTIC in request.modes:
            return True
        if self.connection and self.connection.sums_in_order:
            return True
        return not any(d.is_floating_point or d.is_complex for _, d, _ in request.spec.forms)

    def admit(self, request: Request) -> None:
        """Give a request on CUDA tensors its fence and its modes, on the thread that submits it."""
        tensors = request.inputs[:1] if request.layout else request.inputs or request.outputs
        indices = list(dict.fromkeys(map(Tensor.get_device, tensors)))
        gpus = [index for index in indices if index >= 0]
        device = self.rank_device.settle(gpus[0] if gpus else None)
        on_other_gpu = any(index != device.index for index in gpus)
        has_choice = request.spec.op and not self._always_ordered
        if has_choice and torch.are_deterministic_algorithms_enabled():
            request.add_mode(DETERMINISTIC)
        with using(device.index):
            capturing = torch.cuda.is_current_stream_capturing()
        capture = self._capture(request, indices != [device.index]) if capturing else None
        try:
            spare = self._spare_events.pop()
        except IndexError:
            spare = None
        request.fence = fence = Fence(request, device, on_other_gpu, spare)
        if capture:
            fence.capture = capture
            capture.submitted(request)

    def _capture(self, request: Request, elsewhere: bool) -> graphs.Capture:
        connection, reason = self.connection, None
        if not (connection and connection.routes and self._stream):
            reason = "its process set has not used the GPU yet. Warm up with an ordinary call"
        elif not connection.capturable:
            reason = f"its data goes by {connection.name}. Use NCCL, with a GPU for each rank"
        elif elsewhere:
            reason = f"it has tensors that are not on {self._stream.device}. Move them there"
        else:
            reason = driver.missing()
        if reason or not self._stream:
            raise RuntimeError(
                f"{request.spec.kind} cannot be captured in a CUDA graph, because {reason}, "
                "or call it outside the captured region."
            )
        request.add_mode(CAPTURING)
        request.flags = None  # The host cannot read them.
        return graphs.capture_of(self._engine(), self._stream)

    def run(
        self, batch: list[Request], host: HostTransport, work: Callable[[Transport], None]
    ) -> None:
        """As the driver: call `work` with the group's stream current, between the fences."""
        device, first = self.rank_device.settle(), batch[0]
        for request in batch:
            if request.fence is None and request.on_gpu:  # A stand-in, made on this thread.
                request.fence = Fence(request, device, False)
        fences = [request.fence for request in batch if isinstance(request.fence, Fence)]
        capture = fences[0].capture

        def queue(routes: Routes) -> None:
            for fence in fences:
                stream.wait_event(fence.ready)
                self._spare_events.append(fence.ready)  # The wait is for what it held then.
            # The usual route would serve an alltoall inside a host by an allgather.
            ordered = DETERMINISTIC in first.modes or first.spec.kind == "alltoall"
            route = routes.ordered if ordered else routes.usual
            if capture:
                self._record(first, capture, route, work)
            else:
                work(route)

        # Not torch.cuda.stream(): on a new thread, leaving it would open a context on GPU 0.
        with using(device.index):
            if self._stream is None or self.connection is None:
                self._stream = torch.cuda.Stream(device, priority=-1)
                self.connection = Connection(self._group, self._stream)
                if self._aborted:
                    self.connection.abort()
            stream, connection = self._stream, self.connection
            if capture:
                stream = self._capture_stream or torch.cuda.Stream(device, priority=-1)
                self._capture_stream = stream
            if len(self._group.ranks) > 1:
                _follow_last_launch(stream, device.index, bool(capture))
            previous = current_stream(device.index)
            torch.cuda.set_stream(stream)
            try:
                connection.operate(first, host, queue)
                if connection.nonfinite is not None and not capture:
                    _report_nonfinite(batch, connection.nonfinite)
            finally:
                torch.cuda.set_stream(previous)
                done = stream.record_event()
                for fence in fences:
                    fence.done = done
                for request in batch:
                    if request.flags:
                        request.flags.written = done
                if not capture:
                    connection.progress.add(first, done)
                    self._hold(fences)

    def _record(
        self,
        request: Request,
        capture: graphs.Capture,
        route: Transport,
        work: Callable[[Transport], None],
    ) -> None:
        """Put an operation in the graph that is being captured."""
        assert isinstance(route, DeviceRoute)
        packer = route.packer.for_graph(capture.upload)
        with driver.beside_capture():
            work(dataclasses.replace(route, packer=packer, nonfinite=None))
        self._captured += 1
        capture.ran(request, self._captured)

    def _hold(self, fences: list[Fence]) -> None:
        """Keep the tensors of operations that nobody waits for, until the GPU is past them."""
        queue = self._unfinished
        while queue and (not queue[0].held or not queue[0].done or queue[0].done.query()):
            queue.popleft()
        queue.extend(fences)

    def drain(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def abort(self) -> None:
        self._aborted = True
        if self.connection:
            self.connection.abort()

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection and self._stream:
            graphs.free_graphs(self._engine())
            connection.close()
            for fence in self._unfinished:
                for tensor in (t for tensors in fence.held for t in tensors if t.is_cuda):
                    with contextlib.suppress(RuntimeError):
                        tensor.record_stream(self._stream)
            self._unfinished.clear()


def _follow_last_launch(stream: torch.cuda.Stream, index: int, captured: bool) -> None:
    """In a group's turn: make the GPU keep to `launch_order`, which streams alone would not."""
    last = _last_launch.get((index, captured), stream)
    _last_launch[index, captured] = stream
    if last is stream:
        return
    if captured:
        with torch.cuda.stream(last):
            if not torch.cuda.is_current_stream_capturing():  # That was in an earlier graph.
                return
    stream.wait_stream(last)


def _report_nonfinite(batch: list[Request], nonfinite: Tensor) -> None:
    """With ROUNDEL_DEBUG. Afterwards every rank has the NaN, and none knows whose it was."""
    if nonfinite.item() and batch[0].spec.op in ("sum", "average"):
        labels = ", ".join(request.label for request in batch[:4])
        log.warning("%s: this rank's values are infinite or NaN as they are sent.", labels)
    nonfinite.zero_()
