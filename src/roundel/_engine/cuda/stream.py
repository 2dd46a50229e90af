"""A group's own CUDA stream, and how its work is ordered against the caller's.

An operation starts after what the caller's current stream held when it was submitted. Waiting
for it puts the stream that is current then behind it. The host waits for neither.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel._engine.cuda.connection import Connection, Group
from roundel._engine.cuda.device import RankDevice, current_stream, using
from roundel._engine.request import Request
from roundel._log import log
from roundel._transport.base import HostTransport, Transport
from roundel._transport.cuda.route import DeviceRoute


class Fence:
    """The events around one request. Made on the thread that submits it."""

    def __init__(
        self,
        request: Request,
        device: torch.device,
        visiting: bool,
        spare: torch.cuda.Event | None = None,
    ) -> None:
        self.device = device
        # Tensors on the rank's other GPUs take part through copies on this one.
        self._visitors: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None
        if visiting:
            self._visitors = request.inputs, request.outputs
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
        if self.done is None:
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
        if self._visitors and not request.error:
            (inputs, outputs), self._visitors = self._visitors, None
            if self._engine_allocates:
                pairs = zip(request.outputs, inputs, strict=True)
                request.outputs = [result.to(source.device) for result, source in pairs]
            with torch.inference_mode():
                for output, result in zip(outputs, request.outputs, strict=False):
                    output.copy_(result)


class CommunicationStream:
    """Nothing here touches CUDA until the group's first operation on a CUDA tensor."""

    def __init__(self, rank_device: RankDevice, group: Group) -> None:
        self.rank_device = rank_device
        self.connection: Connection | None = None
        self._group = group
        self._stream: torch.cuda.Stream | None = None
        self._transport: Transport | None = None
        self._unfinished: deque[Fence] = deque()
        self._spare_events: deque[torch.cuda.Event] = deque(maxlen=64)
        self._aborted = False

    @property
    def route(self) -> DeviceRoute | None:
        """The transport, if it is built and runs an operation without waiting for the GPU."""
        route = self._transport
        return route if isinstance(route, DeviceRoute) and not self._group.settings.debug else None

    def admit(self, request: Request) -> None:
        """Give a request on CUDA tensors its fence, on the thread that submits it."""
        tensors = request.inputs[:1] if request.layout else request.inputs or request.outputs
        indices = [index for index in dict.fromkeys(map(Tensor.get_device, tensors)) if index >= 0]
        device = self.rank_device.settle(indices[0])
        with using(device.index):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"{request.spec.kind} cannot be captured in a CUDA graph, because the ranks "
                    "agree on it on the host. Call it outside the captured region."
                )
        try:
            spare = self._spare_events.pop()
        except IndexError:
            spare = None
        request.fence = Fence(request, device, indices != [device.index], spare)

    def run(
        self, batch: list[Request], host: HostTransport, work: Callable[[Transport], None]
    ) -> None:
        """As the driver: call `work` with the group's stream current, between the fences."""
        device = self.rank_device.settle()
        for request in batch:
            if request.fence is None and request.on_gpu:  # A stand-in, made on this thread.
                request.fence = Fence(request, device, False)
        fences = [request.fence for request in batch if isinstance(request.fence, Fence)]
        # Not torch.cuda.stream(): on a new thread, leaving it would open a context on GPU 0.
        with using(device.index):
            if self._stream is None or self.connection is None:
                self._stream = torch.cuda.Stream(device, priority=-1)
                self.connection = Connection(self._group, self._stream)
                if self._aborted:
                    self.connection.abort()
            stream, connection = self._stream, self.connection

            def queue() -> None:
                self._transport = self._transport or connection.open(host)
                for fence in fences:
                    stream.wait_event(fence.ready)
                    self._spare_events.append(fence.ready)  # The wait is for what it held then.
                work(self._transport)

            previous = current_stream(device.index)
            torch.cuda.set_stream(stream)
            try:
                connection.operate(queue)
                if connection.nonfinite is not None:
                    _report_nonfinite(batch, connection.nonfinite)
            finally:
                torch.cuda.set_stream(previous)
                done = stream.record_event()
                for fence in fences:
                    fence.done = done
                for request in batch:
                    if request.flags:
                        request.flags.written = done
                self._hold(fences)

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
        connection, self.connection, self._transport = self.connection, None, None
        if connection and self._stream:
            connection.close()
            for fence in self._unfinished:
                for tensor in (t for tensors in fence.held for t in tensors if t.is_cuda):
                    with contextlib.suppress(RuntimeError):
                        tensor.record_stream(self._stream)
            self._unfinished.clear()


def _report_nonfinite(batch: list[Request], nonfinite: Tensor) -> None:
    """With ROUNDEL_DEBUG. Afterwards every rank has the NaN, and none knows whose it was."""
    if nonfinite.item() and batch[0].spec.op in ("sum", "average"):
        labels = ", ".join(request.label for request in batch[:4])
        log.warning("%s: this rank's values are infinite or NaN as they are sent.", labels)
    nonfinite.zero_()
