"""Channels, over which ranks exchange ranges of bytes: the one step of every GPU collective.

An outbox is the buffer that a rank fills for one exchange. Channels move bytes in the order of the
current stream. They know nothing of CUDA, so they also run on CPU tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from roundel._kernels.packing import aligned, copy_all
from roundel._transport.hierarchy import Hierarchy

Ranges = Callable[[int, int], tuple[int, int]]
"""ranges(a, b) is the start and the end of the bytes in a's outbox that are for b.

Starts are aligned, and the ranges of one outbox are equal or do not overlap.
"""

Messages = list[tuple[Tensor, int]]
"""Flat tensors, none of them empty, each with the peer that it goes to or comes from."""

SendRecv = Callable[[Messages, Messages], None]
"""Sends the first and receives the second, all at once. Messages between two peers keep order."""


Fill = Callable[[Tensor], None]
"""Writes this rank's elements to a flat buffer."""


class Channel(ABC):
    rank: int
    size: int
    capacity: int  # The most bytes that an outbox can hold.
    free = False  # Whether a peer's bytes cost no more to read than this rank's own.

    @abstractmethod
    def outbox(self, length: int) -> Tensor:
        """Bytes to fill for the next exchange. Every rank asks for them, if only for none."""

    @abstractmethod
    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        """What each rank has for this one, to be read before the next exchange; or put `into`."""

    def share(self, outbox: Tensor) -> list[Tensor]:
        """Every rank's outbox. They are equally long."""
        whole = 0, len(outbox)
        return self.exchange(outbox, lambda a, b: whole)

    def scatter(
        self, fill: Fill, dtype: torch.dtype, counts: Sequence[int], op: str
    ) -> list[Tensor]:
        """Split each rank's elements into `counts`, and return the terms of this rank's shard."""
        edges = [0, *accumulate(count * dtype.itemsize for count in counts)]
        outbox = self.outbox(edges[-1])
        fill(outbox.view(dtype))
        terms = self.exchange(outbox, lambda a, b: (edges[b], edges[b + 1]))
        return [term.view(dtype) for term in terms] if counts[self.rank] else []

    def gather(self, outbox: Tensor, lengths: Sequence[int]) -> Tensor:
        """All ranks' outboxes, which have these `lengths`, joined."""
        whole = outbox.new_empty(sum(lengths))
        self.exchange(outbox, lambda a, b: (0, lengths[a]), list(whole.split(list(lengths))))
        return whole


def _deliver(arrivals: list[Tensor], into: list[Tensor] | None) -> list[Tensor]:
    if into is None:
        return arrivals
    copy_all(into, arrivals)
    return into


class SharedChannel(Channel):
    """Ranks that can read each other's memory. `slots[r]` has rank r's outboxes as its rows.

    After `barrier`, the current stream is behind all that any rank queued before its `barrier`.
    So with n slots taken in turn, one can be read until n - 1 more barriers have been called.
    """

    free = True

    def __init__(self, rank: int, slots: Sequence[Tensor], barrier: Callable[[], None]) -> None:
        self.rank, self.size, self.capacity = rank, len(slots), slots[0].shape[1]
        self._turns = [list(turn) for turn in zip(*slots, strict=True)]
        self._barrier = barrier

    def outbox(self, length: int) -> Tensor:
        return self._turns[0][self.rank][:length]

    def publish(self) -> list[Tensor]:
        """Every rank's outbox."""
        self._barrier()
        self._turns.append(self._turns.pop(0))
        return self._turns[-1]

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        slots = self.publish()
        return _deliver([slot[slice(*ranges(a, self.rank))] for a, slot in enumerate(slots)], into)


@dataclass
class MessageChannel(Channel):
    """Ranks that send each other messages. `peers` has each one's number for `send_recv`."""

    rank: int
    peers: Sequence[int]
    send_recv: SendRecv
    device: torch.device
    capacity: int

    def __post_init__(self) -> None:
        self.size = len(self.peers)

    def outbox(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self.device)

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        rank, whole = self.rank, (0, outbox.numel())
        arrivals, sends, receives = [], [], []
        for other, peer in enumerate(self.peers):
            outgoing = outbox if (span := ranges(rank, other)) == whole else outbox[slice(*span)]
            if other == rank:
                arrivals.append(into[rank].copy_(outgoing) if into else outgoing)
                continue
            start, stop = ranges(other, rank)
            arrivals.append(into[other] if into else self.outbox(stop - start))
            if outgoing.numel():
                sends.append((outgoing, peer))
            if stop > start:
                receives.append((arrivals[-1], peer))
        if sends or receives:
            self.send_recv(sends, receives)
        return arrivals


class RelayChannel(Channel):
    """Nodes, each a set of ranks with a shared channel of three slots, joined by their first ranks.

    A first rank sends for its whole node, and `send_recv` knows it by the node's number.
    """

    def __init__(self, plan: Hierarchy, shared: SharedChannel, send_recv: SendRecv) -> None:
        self._own = plan.nodes[plan.node]
        self._others = [(n, node) for n, node in enumerate(plan.nodes) if n != plan.node]
        self.rank, self.size = self._own[plan.index], len(plan.places)
        # One slot has to take in an outbox from everyone.
        self.capacity = shared.capacity // self.size // 256 * 256
        self._shared = shared
        self._send_recv = send_recv

    def outbox(self, length: int) -> Tensor:
        return self._shared.outbox(length)

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        def crossing(senders: Sequence[int], readers: Sequence[int]) -> list[tuple[int, int, int]]:
            """What several ranks of a node read crosses once."""
            spans = dict.fromkeys((a, *ranges(a, b)) for a in senders for b in readers)
            return [(a, start, stop) for a, start, stop in spans if stop > start]

        shared, own = self._shared, self._own
        near = dict(zip(own, shared.publish(), strict=True))
        places, used = {}, 0
        for number, node in self._others:
            for a, start, stop in crossing(node, own):
                places[a, start, stop] = (slice(used, used + stop - start), number)
                used += aligned(stop - start)
        if self.rank == own[0]:
            inbox = shared.outbox(used)
            sends = [
                (near[a][start:stop], number)
                for number, node in self._others
                for a, start, stop in crossing(own, node)
            ]
            self._send_recv(sends, [(inbox[at], number) for at, number in places.values()])
        inbox = shared.publish()[0]

        def arrival(a: int) -> Tensor:
            start, stop = ranges(a, self.rank)
            if a in near:
                return near[a][start:stop]
            return inbox[places[a, start, stop][0]] if stop > start else inbox[:0]

        return _deliver([arrival(a) for a in range(self.size)], into)
