"""The one step that collectives on a device are made of: ranks trade stretches of their outboxes.

Fabrics move bytes in the order of the current stream, and do no arithmetic. They know nothing
of CUDA, so they also run on CPU tensors.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from roundel._kernels.packing import aligned, copy_all

Plan = Callable[[int, int], tuple[int, int]]
"""plan(a, b) is the start and the end of the bytes in a's outbox that are for b.

Starts are aligned, and the stretches of one outbox are equal or do not overlap.
"""

Parcels = list[tuple[Tensor, int]]
"""Bytes, none of them empty, each with the peer that it goes to or comes from."""

Courier = Callable[[Parcels, Parcels], None]
"""Sends the first and receives the second, all at once. Parcels between two peers keep order."""


class Fabric(Protocol):
    rank: int
    size: int
    capacity: int  # The most bytes that an outbox can hold.
    free: bool  # Whether a peer's bytes cost no more to read than this rank's own.

    def outbox(self, length: int) -> Tensor:
        """Bytes to fill for the next trade. Every rank asks for them, if only for none."""

    def trade(self, outbox: Tensor, plan: Plan, into: list[Tensor] | None = None) -> list[Tensor]:
        """What each rank has for this one, to be read before the next trade; or put `into`."""


def _deliver(arrivals: list[Tensor], into: list[Tensor] | None) -> list[Tensor]:
    if into is None:
        return arrivals
    copy_all(into, arrivals)
    return into


class Board:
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

    def trade(self, outbox: Tensor, plan: Plan, into: list[Tensor] | None = None) -> list[Tensor]:
        slots = self.publish()
        return _deliver([slot[slice(*plan(a, self.rank))] for a, slot in enumerate(slots)], into)


class Wired:
    """Ranks that send each other messages. `peers` has the courier's number for each."""

    free = False

    def __init__(
        self, rank: int, peers: Sequence[int], courier: Courier, device: torch.device, capacity: int
    ) -> None:
        self.rank, self.size, self.capacity = rank, len(peers), capacity
        self._peers = peers
        self._courier = courier
        self._device = device

    def outbox(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self._device)

    def trade(self, outbox: Tensor, plan: Plan, into: list[Tensor] | None = None) -> list[Tensor]:
        rank, whole = self.rank, (0, outbox.numel())
        arrivals, sends, receives = [], [], []
        for other, peer in enumerate(self._peers):
            outgoing = outbox if (span := plan(rank, other)) == whole else outbox[slice(*span)]
            if other == rank:
                arrivals.append(into[rank].copy_(outgoing) if into else outgoing)
                continue
            start, stop = plan(other, rank)
            arrivals.append(into[other] if into else self.outbox(stop - start))
            if outgoing.numel():
                sends.append((outgoing, peer))
            if stop > start:
                receives.append((arrivals[-1], peer))
        if sends or receives:
            self._courier(sends, receives)
        return arrivals


class Relay:
    """Islands that each have a board of three slots, and a first rank that sends for them all.

    The courier's number for that rank is its island's. The other ranks need no courier.
    """

    free = False

    def __init__(
        self, rank: int, islands: Sequence[Sequence[int]], board: Board, courier: Courier
    ) -> None:
        self.rank, self.size = rank, sum(map(len, islands))
        # One slot has to take in an outbox from everyone.
        self.capacity = board.capacity // self.size // 256 * 256
        self._own = next(island for island in islands if rank in island)
        self._others = [(n, island) for n, island in enumerate(islands) if rank not in island]
        self._board = board
        self._courier = courier

    def outbox(self, length: int) -> Tensor:
        return self._board.outbox(length)

    def trade(self, outbox: Tensor, plan: Plan, into: list[Tensor] | None = None) -> list[Tensor]:
        def cargo(senders: Sequence[int], readers: Sequence[int]) -> list[tuple[int, int, int]]:
            """What several ranks of an island read crosses once."""
            stretches = dict.fromkeys((a, *plan(a, b)) for a in senders for b in readers)
            return [(a, start, stop) for a, start, stop in stretches if stop > start]

        board, own = self._board, self._own
        near = dict(zip(own, board.publish(), strict=True))
        landing, used = {}, 0
        for number, island in self._others:
            for a, start, stop in cargo(island, own):
                landing[a, start, stop] = (slice(used, used + stop - start), number)
                used += aligned(stop - start)
        if self.rank == own[0]:
            inbox = board.outbox(used)
            sends = [
                (near[a][start:stop], number)
                for number, island in self._others
                for a, start, stop in cargo(own, island)
            ]
            self._courier(sends, [(inbox[place], number) for place, number in landing.values()])
        inbox = board.publish()[0]

        def arrival(a: int) -> Tensor:
            start, stop = plan(a, self.rank)
            if a in near:
                return near[a][start:stop]
            return inbox[landing[a, start, stop][0]] if stop > start else inbox[:0]

        return _deliver([arrival(a) for a in range(self.size)], into)
