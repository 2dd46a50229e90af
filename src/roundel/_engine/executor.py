"""Runs operations that every rank has agreed on, fusing neighbours where it can."""

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._engine.adasum import adasum
from roundel._engine.cuda.stream import CommunicationStream
from roundel._engine.request import Request, Spec
from roundel._kernels.reduction import Reduction
from roundel._transport.base import HostTransport, Transport
from roundel._transport.cpu.shared import Solo
from roundel._transport.tensor_list import even_counts

_BYTES, _ON_GPU = operator.attrgetter("nbytes"), operator.attrgetter("on_gpu")
_MANNER = operator.attrgetter(*(f for f in Spec._fields if f not in ("forms", "labels")))
_KIND = operator.itemgetter(1, 2)  # Of a form: its dtype and device.


def _allocate(like: Tensor, rows: int) -> Tensor:
    with torch.inference_mode(False):  # The result may go on into autograd.
        return like.new_empty((rows, *like.shape[1:]))


def _row_length(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:])


def _weight(request: Request) -> int:
    return sum(map(_BYTES, request.outputs))


def _alike(one: Request, other: Request) -> bool:
    """Whether they differ in nothing but their tensors, and are of a kind that can be fused."""
    fusible = one.spec.kind in ("allreduce", "broadcast") and one.spec.op != "adasum"
    return fusible and _MANNER(one.spec) == _MANNER(other.spec) and one.absent == other.absent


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
        fusion_bytes: int,
    ) -> None:
        self.host = host
        self.comm_stream = comm_stream
        self.devices = _Devices(comm_stream)
        self._ranks = ranks
        self._position = position
        self._fusion_bytes = fusion_bytes
        self._transports: dict[str, Transport] = {"cpu": host}
        # The driver may be any thread, and the tensors may have been made in this mode.
        self._inference_mode = torch.inference_mode()

    def abort(self) -> None:
        self.comm_stream.abort()
        for transport in list(self._transports.values()):
            transport.abort()

    def close(self) -> None:
        """Let go of segments and sockets now, whoever still holds a handle."""
        self.host, self._transports = Solo(), {}
        self.comm_stream.close()

    def batches(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Cut `requests` into runs that can share one pass through the transport."""
        batch = requests[:1]
        room = None
        for request in requests[1:]:
            if fits := _alike(batch[0], request):
                room = (self._fusion_bytes - _weight(batch[0])) if room is None else room
                room -= _weight(request)
                fits = room > 0
            if not fits:
                yield batch
                batch, room = [], None
            batch.append(request)
        if batch:
            yield batch

    def run(self, batch: list[Request]) -> None:
        kind = batch[0].spec.kind
        if kind not in ("barrier", "join"):  # Agreement was all that those needed.
            run: Callable[[list[Request]], None] = getattr(self, f"_{kind}")
            with self._inference_mode:
                if any(map(_ON_GPU, batch)):
                    self.comm_stream.run(
                        batch, self.host, functools.partial(self._on_gpu, run, batch)
                    )
                else:
                    run(batch)

    def _on_gpu(
        self, run: Callable[[list[Request]], None], batch: list[Request], transport: Transport
    ) -> None:
        self._transports["cuda"] = transport
        run(batch)

    def _transport(self, device: str) -> Transport:
        return self._transports[device]

    def _reduction(self, request: Request) -> Reduction:
        spec = request.spec
        counted = len(self._ranks) - (len(request.absent) if spec.under_join == "active" else 0)
        return Reduction.of(spec.op, counted, spec.prescale, spec.postscale, spec.wire)

    def _share(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        return [array("q", part) for part in self.host.exchange(array("q", numbers).tobytes())]

    def _allreduce(self, batch: list[Request]) -> None:
        first, *others = batch
        how = self._reduction(first)
        if first.bundle and not others and (route := self.comm_stream.route):
            words = first.flags.words if first.flags else None
            return route.reduce(first.bundle, first.bundle, how, words)
        kinds: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        for request in batch:
            request.unbundle()
            if request.flags:
                request.flags.scan(request.inputs)
            at = 0
            for kind, run in itertools.groupby(map(_KIND, request.spec.forms)):
                sources, targets = kinds.setdefault(kind, ([], []))
                end = at + len(list(run))
                sources += request.inputs[at:end]
                targets += request.outputs[at:end]
                at = end
        for (_, device), (sources, targets) in kinds.items():
            transport = self._transport(device)
            if how.op == "adasum":
                for source, target in zip(sources, targets, strict=True):
                    adasum(transport, self._position, len(self._ranks), source, target, how)
            else:
                transport.allreduce(sources, targets, how)

    def _broadcast(self, batch: list[Request]) -> None:
        root = self._ranks.index(batch[0].spec.root)
        kinds: dict[str, list[Tensor]] = {}
        for request in batch:
            for form, tensor in zip(request.spec.forms, request.outputs, strict=True):
                kinds.setdefault(form[2], []).append(tensor)
        for device, tensors in kinds.items():
            self._transport(device).broadcast(tensors, root)

    def _allgather(self, batch: list[Request]) -> None:
        (request,) = batch
        rows = list(zip(*self._share([len(tensor) for tensor in request.inputs]), strict=True))
        outputs = []
        for form, source, shares in zip(request.spec.forms, request.inputs, rows, strict=True):
            outputs.append(_allocate(source, sum(shares)))
            counts = [share * _row_length(source) for share in shares]
            self._transport(form[2]).allgather(source, counts, outputs[-1])
        request.outputs, request.answer = outputs, rows

    def _reducescatter(self, batch: list[Request]) -> None:
        (request,) = batch
        how = self._reduction(request)
        tensors = zip(request.spec.forms, request.inputs, request.outputs, strict=True)
        for form, source, target in tensors:
            shares = request.spec.rows or even_counts(len(source), len(self._ranks))
            counts = [share * _row_length(source) for share in shares]
            self._transport(form[2]).reducescatter(source, counts, target, how)

    def _alltoall(self, batch: list[Request]) -> None:
        (request,) = batch
        (source,) = request.inputs
        rows = self._share(request.splits)
        request.answer = [sent[self._position] for sent in rows]
        target = _allocate(source, sum(request.answer))
        counts = [[share * _row_length(source) for share in sent] for sent in rows]
        self._transport(request.spec.forms[0][2]).alltoall(source, counts, target)
        request.outputs = [target]
