"""The ranks of one host: over shared memory, or a rank on its own.

Each is a whole transport, and also the lower level of the hierarchy.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from roundel._kernels import native
from roundel._kernels.reduce import reduce_into
from roundel._kernels.reduction import Reduction
from roundel._transport.base import Counts, HostTransport
from roundel._transport.tensor_list import TensorList


class HostLevel(Protocol):
    """The steps inside a host, in a collective on two levels."""

    def scatter_reduced(
        self, source: TensorList, start: int, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        """Split `source` from `start` on into `counts`; rank r gets the reduction of shard r."""

    def gather_into(
        self, source: Tensor | None, counts: Sequence[int], target: TensorList, start: int
    ) -> None:
        """Join every rank's `source` in `target` from `start` on. None: it is in place."""


class Local(HostTransport, HostLevel, Protocol):
    """A host's transport."""


def _spans(tensor: Tensor) -> bytes:
    return native.words((tensor.data_ptr(), tensor.numel()))


def _in_rank_order(tensors: list[Tensor], counts: Counts) -> list[Tensor]:
    """Rank 0's shard of each tensor, then rank 1's, and so on."""
    if len(tensors) == 1:
        return tensors
    shards = [t.view(-1).split_with_sizes(list(c)) for t, c in zip(tensors, counts, strict=True)]
    return [shard for own in zip(*shards, strict=True) for shard in own]


class SharedMemory:
    def __init__(self, segment: "native.core.Segment", size: int, slot_bytes: int) -> None:
        self.segment = segment
        self._size = size
        self._message_bytes = slot_bytes - 8  # The core puts the length in front.

    def agree(self, key: int, digest: int) -> bool:
        return self.segment.agree(key, digest)

    def exchange(self, message: bytes) -> list[bytes]:
        # A full slot means that more follows.
        limit = self._message_bytes
        rounds = [self.segment.swap(message[:limit])]
        while any(len(part) == limit for part in rounds[-1]):
            start = len(rounds) * limit
            rounds.append(self.segment.swap(message[start : start + limit]))
        if len(rounds) == 1:
            return rounds[0]
        return [b"".join(parts) for parts in zip(*rounds, strict=True)]

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        source, target = TensorList(sources), TensorList(targets)
        reduction = native.reduction(how, source.dtype, target.dtype)
        self.segment.allreduce(reduction, source.spans, target.spans)

    def reducescatter(
        self, sources: list[Tensor], counts: Counts, targets: list[Tensor], how: Reduction
    ) -> None:
        source, target = TensorList(_in_rank_order(sources, counts)), TensorList(targets)
        reduction = native.reduction(how, source.dtype, target.dtype)
        totals = native.words(map(sum, zip(*counts, strict=True)))
        self.segment.reducescatter(reduction, source.spans, 0, totals, target.spans)

    def allgather(self, sources: list[Tensor], counts: Counts, targets: list[Tensor]) -> None:
        source = TensorList(sources, raw=True)
        target = TensorList(_in_rank_order(targets, counts), raw=True)
        lengths = [[n * t.itemsize for n in row] for t, row in zip(sources, counts, strict=True)]
        totals = native.words(map(sum, zip(*lengths, strict=True)))
        self.segment.allgather(1, source.spans, target.spans, 0, totals)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        data = TensorList(tensors, raw=True)
        self.gather_into(None, only(root, data.length, self._size), data, 0)

    def alltoall(self, source: Tensor, counts: Counts, target: Tensor) -> None:
        matrix = native.words([count * source.itemsize for row in counts for count in row])
        self.segment.alltoall(source.data_ptr(), matrix, target.data_ptr())

    def scatter_reduced(
        self, source: TensorList, start: int, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        reduction = native.reduction(how, source.dtype, target.dtype)
        self.segment.reducescatter(
            reduction, source.spans, start, native.words(counts), _spans(target)
        )

    def gather_into(
        self, source: Tensor | None, counts: Sequence[int], target: TensorList, start: int
    ) -> None:
        own = b"" if source is None else _spans(source)
        self.segment.allgather(
            target.dtype.itemsize, own, target.spans, start, native.words(counts)
        )

    def set_eager(self, eager: bool) -> None:
        self.segment.set_eager(eager)

    def abort(self) -> None:
        self.segment.abort()


class Solo:
    """One rank, which needs neither the core nor anyone else."""

    def agree(self, key: int, digest: int) -> bool:
        return True

    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        for source, target in zip(sources, targets, strict=True):
            reduce_into(target, [source], how)

    def reducescatter(
        self, sources: list[Tensor], counts: Counts, targets: list[Tensor], how: Reduction
    ) -> None:
        self.allreduce(sources, targets, how)

    def allgather(self, sources: list[Tensor], counts: Counts, targets: list[Tensor]) -> None:
        for source, target in zip(sources, targets, strict=True):
            target.view(-1).copy_(source.view(-1))

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        """The root has its own tensors."""

    def alltoall(self, source: Tensor, counts: Counts, target: Tensor) -> None:
        target.view(-1).copy_(source.view(-1))

    def scatter_reduced(
        self, source: TensorList, start: int, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        for piece, place in source.beside(start, target):
            reduce_into(place, [piece], how)

    def gather_into(
        self, source: Tensor | None, counts: Sequence[int], target: TensorList, start: int
    ) -> None:
        if source is not None:
            for piece, value in target.beside(start, source):
                piece.copy_(value)

    def set_eager(self, eager: bool) -> None:
        """There is nobody to wait for."""

    def abort(self) -> None:
        """There is no wait to end."""


def only(rank: int, count: int, size: int) -> list[int]:
    """Counts in which one rank has everything."""
    return [0] * rank + [count] + [0] * (size - rank - 1)
