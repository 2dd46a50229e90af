"""What the engine asks of a transport.

Ranks are positions in the group. Tensors are contiguous, and counts are in elements. Every rank
makes the same calls in the same order, from one thread at a time. A call that cannot finish
raises ConnectionError, after which the transport is of no further use.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from roundel._kernels.reduction import Reduction

Counts = Sequence[Sequence[int]]


class Transport(Protocol):
    """Collectives on the tensors of one kind of device."""

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        """Reduce each source into its target, which may be the same tensor.

        The sources share one dtype, and the targets one. An element's result must not depend
        on which other tensors are in the list, because timing decides that. NCCL's own sums are
        the exception, so the engine never fuses them.
        """

    def reducescatter(
        self, sources: list[Tensor], counts: Counts, targets: list[Tensor], how: Reduction
    ) -> None:
        """Split source i into counts[i]; rank r gets the reduction of shard r in its target i.

        The dtypes are as in `allreduce`. A target may be a view of its own shard of the source.
        """

    def allgather(self, sources: list[Tensor], counts: Counts, targets: list[Tensor]) -> None:
        """Join the counts[i][r] elements of each rank r's source i in target i.

        The tensors may differ in dtype. A source may be a view of its own place in the target.
        """

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        """Overwrite `tensors`, of any dtypes, with the root's."""

    def alltoall(self, source: Tensor, counts: Counts, target: Tensor) -> None:
        """Rank a sends counts[a][b] elements to rank b; both tensors are in rank order."""

    def abort(self) -> None:
        """Make the call in progress, and later ones, raise. Safe from any thread."""


class HostTransport(Transport, Protocol):
    """A transport for CPU tensors, which also carries the engine's own messages."""

    def agree(self, key: int, digest: int) -> bool:
        """Wait for every rank, and say whether all gave the same two 64-bit words."""

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order."""

    def set_eager(self, eager: bool) -> None:
        """Say whether the program is waiting, in which case it is worth spinning."""
