"""The transport for a group that does not fit in one segment: a link, over shared memory."""

import struct
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from roundel._kernels.reduction import Reduction
from roundel._settings import Settings
from roundel._transport.base import Counts
from roundel._transport.cpu.leaders import Leaders, pack, unpack
from roundel._transport.cpu.links import Link
from roundel._transport.cpu.route import Route
from roundel._transport.cpu.shared import Local, Solo
from roundel._transport.hierarchy import needs_one_stage
from roundel._transport.tensor_list import TensorList

_DATA = 4  # A tag; the routes and the leaders use others.


class Network:
    """`hosts` lists the ranks that share each segment. `compress` is False on one machine."""

    def __init__(
        self,
        rank: int,
        hosts: list[list[int]],
        local: Local,
        link: Link,
        settings: Settings,
        compress: bool,
    ) -> None:
        self._rank = rank
        self.hosts = hosts
        self._local = local
        self._link = link
        self._compress = compress
        leaders = [host[0] for host in hosts]
        self._leaders = Leaders(rank, leaders, link) if rank in leaders else None
        alone = [[peer] for peer in range(sum(map(len, hosts)))]
        self._flat = Route(rank, alone, Solo(), link, settings.chunk_bytes)
        hierarchical = Route(rank, hosts, local, link, settings.chunk_bytes)
        # It is never flat, since that would round what stays inside a host.
        self.quantized = hierarchical.quantized() if compress else None
        self._reducing = self._flat if settings.hierarchical_allreduce is False else hierarchical
        gather = settings.hierarchical_allgather
        self._gathering = (
            self._reducing if gather is None else hierarchical if gather else self._flat
        )

    def agree(self, key: int, digest: int) -> bool:
        agreed = self._local.agree(key, digest)
        if self._leaders:
            agreed = self._leaders.agree(struct.pack("<QQ", key, digest), host_agrees=agreed)
        return self._local.exchange(b"1" * agreed)[0] == b"1"

    def exchange(self, message: bytes) -> list[bytes]:
        near, everything = self._local.exchange(message), b""
        if self._leaders:
            everything = b"".join(self._leaders.allgather(pack(near)))
        in_host_order = unpack(self._local.exchange(everything)[0])
        messages = dict(zip(chain(*self.hosts), in_host_order, strict=True))
        return [messages[rank] for rank in range(len(messages))]

    def _route(self, how: Reduction, dtype: torch.dtype) -> tuple[Route, Reduction]:
        route = self._flat if needs_one_stage(how, dtype) else self._reducing
        return route, how if self._compress else how._replace(wire=None)

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        route, how = self._route(how, sources[0].dtype)
        route.allreduce(TensorList(sources), TensorList(targets), how)

    def reducescatter(
        self, sources: list[Tensor], counts: Counts, targets: list[Tensor], how: Reduction
    ) -> None:
        route, how = self._route(how, sources[0].dtype)
        for source, shares, target in zip(sources, counts, targets, strict=True):
            route.reducescatter(source, shares, target, how)

    def allgather(self, sources: list[Tensor], counts: Counts, targets: list[Tensor]) -> None:
        for source, shares, target in zip(sources, counts, targets, strict=True):
            self._gathering.allgather(source, shares, target)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        self._gathering.broadcast(TensorList(tensors, raw=True), root)

    def alltoall(self, source: Tensor, counts: Counts, target: Tensor) -> None:
        rank, size = self._rank, len(counts)
        outgoing = source.view(-1).split_with_sizes(list(counts[rank]))
        incoming = target.view(-1).split_with_sizes([row[rank] for row in counts])
        transfers: list[Any] = []
        for step in range(1, size):
            sender, receiver = (rank - step) % size, (rank + step) % size
            transfers += self._link.receive(incoming[sender], sender, _DATA)
            transfers += self._link.send(outgoing[receiver], receiver, _DATA)
        incoming[rank].copy_(outgoing[rank])
        self._link.wait(transfers)

    def set_eager(self, eager: bool) -> None:
        """The link never spins. A host's ranks always do, briefly, since they move in step."""

    def abort(self) -> None:
        self._local.abort()
        self._link.abort()
