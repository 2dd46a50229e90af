"""Runs operations that every rank has agreed on, fusing neighbours where it can."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from roundel._engine.adasum import adasum
from roundel._engine.cuda.stream import CommunicationStream
from roundel._engine.launch_order import Turns
from roundel._engine.request import Form, Request, Spec
from roundel._kernels.packing import PaddedList
from roundel._kernels.quantize import FORMATS
from roundel._kernels.reduction import FLOAT_TYPES, Reduction
from roundel._transport.base import HostTransport, Transport
from roundel._transport.cpu.network import Network
from roundel._transport.cpu.quantized import Quantizing, Task
from roundel._transport.cpu.shared import Solo
from roundel._transport.cuda.quantized import on_gpus
from roundel._transport.cuda.route import DeviceRoute
from roundel._transport.tensor_list import even_counts

_BYTES, _ON_GPU = attrgetter("nbytes"), attrgetter("on_gpu")
_ARGUMENTS = attrgetter(*(f for f in Spec._fields if f not in ("forms", "labels")))
_DTYPE_AND_DEVICE, _DEVICE = itemgetter(1, 2), itemgetter(slice(2, None))  # Of a form.


def _allocate(like: Tensor, rows: int) -> Tensor:
    with torch.inference_mode(False):  # The result may go on into autograd.
        return like.new_empty((rows, *like.shape[1:]))


def _counts(tensors: Sequence[Tensor], rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """Each tensor's numbers of rows, as numbers of elements."""
    lengths = [math.prod(tensor.shape[1:]) for tensor in tensors]
    return [[n * length for n in each] for length, each in zip(lengths, rows, strict=True)]


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))


def _joined(batch: list[Request], field: str) -> list[Any]:
    return list(chain.from_iterable(map(attrgetter(field), batch)))


def _fusible(one: Request, other: Request) -> bool:
    """Whether they differ in nothing but their tensors, and are of a kind that can be fused."""
    fusible = one.spec.kind in ("allreduce", "broadcast") and one.spec.op != "adasum"
    alike = (one.absent, one.modes) == (other.absent, other.modes)
    return fusible and alike and _ARGUMENTS(one.spec) == _ARGUMENTS(other.spec)


class _Devices(dict[str, torch.device]):
    """Where this rank keeps each kind of tensor. The GPU is chosen only when it is asked for."""

    def __init__(self, comm_stream: CommunicationStream) -> None:
        super().__init__(cpu=torch.device("cpu"))
        self._comm_stream = comm_stream

    def __missing__(self, kind: str) -> torch.device:
        return self._comm_stream.rank_device.settle()


class Executor:
    def __init__(
        self,
        ranks: Sequence[int],
        position: int,
        host: HostTransport,
        comm_stream: CommunicationStream,
        turns: Turns,
        fusion_bytes: int,
    ) -> None:
        self.host = host
        self.comm_stream = comm_stream
        self.turns = turns
        self.devices = _Devices(comm_stream)
        self._ranks = ranks
        self._position = position
        self._fusion_bytes = fusion_bytes
        self._transports: dict[str, Transport] = {"cpu": host}
        # The driver may be any thread, and the tensors may have been made in this mode.
        self._inference_mode = torch.inference_mode()

    def abort(self) -> None:
        self.turns.abort()
        self.comm_stream.abort()
        for transport in list(self._transports.values()):
            transport.abort()

    def close(self) -> None:
        """Let go of segments and sockets now, whoever still holds a handle."""
        self.host, self._transports = Solo(), {}
        self.comm_stream.close()

    def batches(self, requests: list[Request]) -> list[list[Request]]:
        """Split `requests` into runs that can share one pass through the transport."""
        batches: list[list[Request]] = []
        room = 0
        for request in requests:
            nbytes = sum(map(_BYTES, request.outputs))
            alone = request.on_gpu and not self.comm_stream.may_fuse(request)
            if alone or nbytes >= room or not _fusible(batches[-1][0], request):
                batches.append([])
                room = 0 if alone else self._fusion_bytes
            batches[-1].append(request)
            room -= nbytes
        return batches

    def run(self, batch: list[Request]) -> None:
        kind = batch[0].spec.kind
        if kind in ("barrier", "join"):  # Agreement was all that those needed.
            return
        run: Callable[[list[Request]], None] = getattr(self, f"_{kind}")

        def run_on_gpu(transport: Transport) -> None:
            self._transports["cuda"] = transport
            run(batch)

        with self._inference_mode:
            if any(map(_ON_GPU, batch)):
                work = partial(self.comm_stream.run, batch, self.host, run_on_gpu)
                self.turns.launch(self.host, work)
            else:
                run(batch)

    def _passes(
        self, forms: Sequence[Form], by: Callable[[Form], Any], *columns: Sequence[Any]
    ) -> Iterator[tuple[Transport, list[list[Any]]]]:
        """Group tensors `by` their forms. Give each group's transport and part of `columns`."""
        keys = list(map(by, forms))
        for key in dict.fromkeys(keys):
            chosen = list(map(key.__eq__, keys))
            yield self._transports[key[-1]], [list(compress(c, chosen)) for c in columns]

    def _reduction(self, request: Request) -> Reduction:
        spec = request.spec
        counted = len(self._ranks) - (len(request.absent) if spec.under_join == "active" else 0)
        cast = None if spec.wire in FORMATS else spec.wire
        return Reduction.of(spec.op, counted, spec.prescale, spec.postscale, cast)

    def _quantizes(self, spec: Spec) -> bool:
        """Inside one host, 8 and 4 bits change nothing."""
        return spec.wire in FORMATS and isinstance(self.host, Network) and bool(self.host.quantized)

    def _reduce_quantized(self, batch: list[Request], counts: Sequence[Any] | None = None) -> None:
        """Allreduces, or one reduce-scatter with `counts`. Only real floats are rounded."""
        host, how = self.host, self._reduction(batch[0])
        assert isinstance(host, Network) and host.quantized
        tasks: dict[str, list[Task]] = {}  # By the type of device.
        for request in batch:
            assert request.residual
            columns = request.inputs, request.outputs, counts or ()
            passes = self._passes(request.spec.forms, _DTYPE_AND_DEVICE, *columns)
            for part, (transport, (sources, targets, shares)) in enumerate(passes):
                if sources[0].dtype in FLOAT_TYPES:
                    task = Task(sources, targets, request.residual, part, shares or None)
                    tasks.setdefault(sources[0].device.type, []).append(task)
                elif shares:
                    transport.reducescatter(sources, shares, targets, how)
                else:
                    transport.allreduce(sources, targets, how)
        for kind, listed in tasks.items():
            route: Quantizing = host.quantized
            if kind == "cuda":
                route = on_gpus(self._transports[kind], route, host.hosts, self.devices[kind])
            route.reduce(listed, how, FORMATS[batch[0].spec.wire])

    def _exchange(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        return [array("q", part) for part in self.host.exchange(array("q", numbers).tobytes())]

    def _shares(self, spec: Spec, wholes: Sequence[Tensor]) -> list[Sequence[int]]:
        """How many rows of each tensor belong to each rank."""
        return [spec.rows or even_counts(whole.shape[0], len(self._ranks)) for whole in wholes]

    def _allreduce(self, batch: list[Request]) -> None:
        first = batch[0]
        how, quantizes = self._reduction(first), self._quantizes(first.spec)
        route = self._transports["cuda"] if first.layout and len(batch) == 1 else None
        if isinstance(route, DeviceRoute) and route.nonfinite is None and not quantizes:
            source = target = PaddedList(first.inputs, layout=first.layout)
            if first.outputs is not first.inputs:
                target = PaddedList(first.outputs, layout=first.layout)
            return route.reduce(source, target, how, first.flags.words if first.flags else None)
        for request in batch:
            if request.layout:
                request.inputs = list(map(_in_memory_order, request.inputs))
                request.outputs = list(map(_in_memory_order, request.outputs))
            if request.flags:
                request.flags.scan(request.inputs)
        if quantizes:
            return self._reduce_quantized(batch)
        columns = _joined(batch, "inputs"), _joined(batch, "outputs")
        forms = _joined(batch, "spec.forms")
        for transport, (sources, targets) in self._passes(forms, _DTYPE_AND_DEVICE, *columns):
            if how.op == "adasum":
                for pair in zip(sources, targets, strict=True):
                    adasum(transport, self._position, len(self._ranks), *pair, how)
            else:
                transport.allreduce(sources, targets, how)

    def _broadcast(self, batch: list[Request]) -> None:
        root, forms = self._ranks.index(batch[0].spec.root), _joined(batch, "spec.forms")
        for transport, (tensors,) in self._passes(forms, _DEVICE, _joined(batch, "outputs")):
            transport.broadcast(tensors, root)

    def _allgather(self, batch: list[Request]) -> None:
        (request,) = batch
        spec, inputs = request.spec, request.inputs
        if spec.forms and spec.forms[0][0][0] is not None:
            rows = self._shares(spec, request.outputs)
        else:
            rows = list(zip(*self._exchange([x.shape[0] for x in inputs]), strict=True))
            request.outputs = list(map(_allocate, inputs, map(sum, rows)))
        request.answer = rows
        columns = inputs, _counts(request.outputs, rows), request.outputs
        for transport, (sources, counts, targets) in self._passes(spec.forms, _DEVICE, *columns):
            transport.allgather(sources, counts, targets)

    def _reducescatter(self, batch: list[Request]) -> None:
        (request,) = batch
        spec, inputs, how = request.spec, request.inputs, self._reduction(request)
        columns = inputs, _counts(inputs, self._shares(spec, inputs)), request.outputs
        if self._quantizes(spec):
            return self._reduce_quantized(batch, columns[1])
        passes = self._passes(spec.forms, _DTYPE_AND_DEVICE, *columns)
        for transport, (sources, counts, targets) in passes:
            transport.reducescatter(sources, counts, targets, how)

    def _graph_replay(self, batch: list[Request]) -> None:
        batch[0].launch()

    def _alltoall(self, batch: list[Request]) -> None:
        (request,) = batch
        (source,) = request.inputs
        rows = self._exchange(request.splits)
        request.answer = [sent[self._position] for sent in rows]
        target = _allocate(source, sum(request.answer))
        transport = self._transports[request.spec.forms[0][2]]
        transport.alltoall(source, _counts([source] * len(rows), rows), target)
        request.outputs = [target]
