"""The transport for a group that does not fit in one segment: a link, over shared memory."""

import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel._kernels.reduction import Reduction
from roundel._settings import Settings
from roundel._transport.base import Counts
from roundel._transport.cpu.links import Link
from roundel._transport.cpu.route import Route
from roundel._transport.cpu.shared import Local, Solo
from roundel._transport.hierarchy import needs_one_stage
from roundel._transport.tensor_list import TensorList

_CONTROL, _DATA = 3, 4  # Tags; the routes use others.
_FIRST_PACKET = 512  # Most of the engine's messages fit, and so take one trip.
_LENGTH = struct.Struct("<Q")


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
        self._hosts = hosts
        self._local = local
        self._link = link
        self._compress = compress
        self._leaders = [host[0] for host in hosts]
        alone = [[peer] for peer in range(sum(map(len, hosts)))]
        self._flat = Route(rank, alone, Solo(), link, settings.chunk_bytes)
        hierarchical = Route(rank, hosts, local, link, settings.chunk_bytes)
        self._reducing = self._flat if settings.hierarchical_allreduce is False else hierarchical
        gather = settings.hierarchical_allgather
        self._gathering = (
            self._reducing if gather is None else hierarchical if gather else self._flat
        )

    def agree(self, key: int, digest: int) -> bool:
        verdict = b""
        united = self._local.agree(key, digest)
        if self._rank in self._leaders:
            claim = struct.pack("<QQ", key, digest) if united else b""
            verdict = b"1" if set(self._among_leaders(claim)) == {claim} and united else b""
        return self._local.exchange(verdict)[0] == b"1"

    def exchange(self, message: bytes) -> list[bytes]:
        near, everything = self._local.exchange(message), b""
        if self._rank in self._leaders:
            joined = b"".join(_LENGTH.pack(len(part)) + part for part in near)
            everything = b"".join(self._among_leaders(joined))
        everything = self._local.exchange(everything)[0]
        messages, at = {}, 0
        for host in self._hosts:
            for rank in host:
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(everything, at)[0]
                messages[rank] = everything[start:at]
        return [messages[rank] for rank in range(len(messages))]

    def _among_leaders(self, message: bytes) -> list[bytes]:
        framed = (_LENGTH.pack(len(message)) + message).ljust(_FIRST_PACKET, b"\0")
        heads = self._swap(framed[:_FIRST_PACKET], [_FIRST_PACKET] * len(self._leaders))
        ends = [_LENGTH.size + _LENGTH.unpack_from(head)[0] for head in heads]
        if max(ends) > _FIRST_PACKET:
            rests = self._swap(framed[_FIRST_PACKET:], [max(e - _FIRST_PACKET, 0) for e in ends])
            heads = [head + rest for head, rest in zip(heads, rests, strict=True)]
        return [head[_LENGTH.size : end] for head, end in zip(heads, ends, strict=True)]

    def _swap(self, packet: bytes, lengths: list[int]) -> list[bytes]:
        own = np.frombuffer(bytearray(packet), np.uint8)
        buffers = [np.empty(length, np.uint8) for length in lengths]
        transfers: list[Any] = []
        for index, leader in enumerate(self._leaders):
            if leader == self._rank:
                buffers[index] = own
            else:
                transfers += self._link.receive(torch.from_numpy(buffers[index]), leader, _CONTROL)
                transfers += self._link.send(torch.from_numpy(own), leader, _CONTROL)
        self._link.wait(transfers)
        return [buffer.tobytes() for buffer in buffers]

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
