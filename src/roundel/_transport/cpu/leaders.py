"""Agreement among the first ranks of a group's hosts, in log2(hosts) steps.

In each step a leader passes what it has learnt so far to the leader 1, 2, 4, ... places before it
(Bruck et al., 1997). That works for any number of hosts, and no leader does more than another.
"""

import struct
from collections.abc import Sequence

import numpy as np
import torch

from roundel._transport.cpu.links import Link

_TAG = 3
_FIRST_PACKET = 512  # Most of the engine's messages fit, and so take one trip.
_LENGTH = struct.Struct("<Q")


def pack(parts: Sequence[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def unpack(data: bytes) -> list[bytes]:
    parts, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        parts.append(data[start:end])
    return parts


class Leaders:
    def __init__(self, rank: int, leaders: Sequence[int], link: Link) -> None:
        self._link, self._count = link, len(leaders)
        self._index = index = leaders.index(rank)
        distances = [2**step for step in range((self._count - 1).bit_length())]
        self._steps = [(leaders[index - d], leaders[(index + d) % self._count]) for d in distances]

    def agree(self, claim: bytes, host_agrees: bool) -> bool:
        """Whether every `host_agrees`, and all make the same `claim`, whose length is fixed."""
        agreed = host_agrees
        for receiver, sender in self._steps:
            own = bytes([agreed]) + claim
            agreed &= self._swap(own, receiver, len(own), sender) == own
        return agreed

    def allgather(self, message: bytes) -> list[bytes]:
        known = [message]  # This leader's, and those of the leaders after it.
        for receiver, sender in self._steps:
            framed = pack([pack(known[: self._count - len(known)])]).ljust(_FIRST_PACKET, b"\0")
            data = self._swap(framed[:_FIRST_PACKET], receiver, _FIRST_PACKET, sender)
            end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            data += self._swap(
                framed[_FIRST_PACKET:], receiver, max(end - _FIRST_PACKET, 0), sender
            )
            known += unpack(data[_LENGTH.size : end])
        first = -self._index % self._count
        return known[first:] + known[:first]

    def _swap(self, data: bytes, receiver: int, length: int, sender: int) -> bytes:
        """Send `data` to one leader while receiving `length` bytes from another."""
        own, theirs = np.frombuffer(bytearray(data), np.uint8), np.empty(length, np.uint8)
        transfers = self._link.receive(torch.from_numpy(theirs), sender, _TAG)
        self._link.wait(transfers + self._link.send(torch.from_numpy(own), receiver, _TAG))
        return theirs.tobytes()
