"""Channels, over which ranks exchange ranges of bytes: the one step of every GPU collective.

Channels move bytes in the order of the current stream, and do no arithmetic. They know nothing
of CUDA, so they also run on CPU tensors.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from roundel._kernels.packing import aligned, copy_all

Ranges = Callable[[int, int], tuple[int, int]]
"""ranges(a, b) is the start and the end of the bytes in a's outbox that are for b.

Starts are aligned, and the stretches of one outbox are equal or do not overlap.
"""

Messages = list[tuple[Tensor, int]]
"""Bytes, none of them empty, each with the peer that it goes to or comes from."""

SendRecv = Callable[[Messages, Messages], None]
"""Sends the first and receives the second, all at once. Messages between two peers keep order."""


class Channel(Protocol):
    rank: int
    size: int
    capacity: int  # The most bytes that an outbox can hold.
    free: bool  # Whether a peer's bytes cost no more to read than this rank's own.

    def outbox(self, length: int) -> Tensor:
        """Bytes to fill for the next exchange. Every rank asks for them, if only for none."""

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        """What each rank has for this one, to be read before the next exchange; or put `into`."""


def _deliver(arrivals: list[Tensor], into: list[Tensor] | None) -> list[Tensor]:
    if into is None:
        return arrivals
    copy_all(into, arrivals)
    return into


class SharedChannel:
    """Ranks that can read each other's memory. `slots[r]` has rank r's outboxes as its rows.

    After `meet`, the current stream is behind all that any rank put on its own before `meet`.
    So with n slots taken in turn, one can be read until the rank meets the others n - 1 times more.
    """

    free = True

    def __init__(self, rank: int, slots: Sequence[Tensor], meet: Callable[[], None]) -> None:
        self.rank, self.size, self.capacity = rank, len(slots), slots[0].shape[1]
        self._turns = [list(turn) for turn in zip(*slots, strict=True)]
        self._meet = meet

    def outbox(self, length: int) -> Tensor:
        return self._turns[0][self.rank][:length]

    def publish(self) -> list[Tensor]:
        """Every rank's outbox."""
        self._meet()
        self._turns.append(self._turns.pop(0))
        return self._turns[-1]

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        slots = self.publish()
        return _deliver([slot[slice(*ranges(a, self.rank))] for a, slot in enumerate(slots)], into)


class MessageChannel:
    """Ranks that send each other messages. `peers` has each one's number for `send_recv`."""

    free = False

    def __init__(
        self,
        rank: int,
        peers: Sequence[int],
        send_recv: SendRecv,
        device: torch.device,
        capacity: int,
    ) -> None:
        self.rank, self.size, self.capacity = rank, len(peers), capacity
        self._peers = peers
        self._send_recv = send_recv
        self._device = device

    def outbox(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self._device)

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        rank, whole = self.rank, (0, outbox.numel())
        arrivals, sends, receives = [], [], []
        for other, peer in enumerate(self._peers):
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
            self._send_recv(sends, receives)
        return arrivals


class RelayChannel:
    """Nodes, each a set of ranks with a shared channel of three slots, joined by their first ranks.

    A first rank sends for its whole node, and `send_recv` knows it by the node's number.
    """

    free = False

    def __init__(
        self,
        rank: int,
        nodes: Sequence[Sequence[int]],
        shared_channel: SharedChannel,
        send_recv: SendRecv,
    ) -> None:
        self.rank, self.size = rank, sum(map(len, nodes))
        # One slot has to take in an outbox from everyone.
        self.capacity = shared_channel.capacity // self.size // 256 * 256
        self._own = next(node for node in nodes if rank in node)
        self._others = [(n, node) for n, node in enumerate(nodes) if rank not in node]
        self._shared = shared_channel
        self._send_recv = send_recv

    def outbox(self, length: int) -> Tensor:
        return self._shared.outbox(length)

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        def crossing(senders: Sequence[int], readers: Sequence[int]) -> list[tuple[int, int, int]]:
            """What several ranks of a node read crosses once."""
            stretches = dict.fromkeys((a, *ranges(a, b)) for a in senders for b in readers)
            return [(a, start, stop) for a, start, stop in stretches if stop > start]

        shared_channel, own = self._shared, self._own
        near = dict(zip(own, shared_channel.publish(), strict=True))
        landing, used = {}, 0
        for number, node in self._others:
            for a, start, stop in crossing(node, own):
                landing[a, start, stop] = (slice(used, used + stop - start), number)
                used += aligned(stop - start)
        if self.rank == own[0]:
            inbox = shared_channel.outbox(used)
            sends = [
                (near[a][start:stop], number)
                for number, node in self._others
                for a, start, stop in crossing(own, node)
            ]
            self._send_recv(sends, [(inbox[place], number) for place, number in landing.values()])
        inbox = shared_channel.publish()[0]

        def arrival(a: int) -> Tensor:
            start, stop = ranges(a, self.rank)
            if a in near:
                return near[a][start:stop]
            return inbox[landing[a, start, stop][0]] if stop > start else inbox[:0]

        return _deliver([arrival(a) for a in range(self.size)], into)
