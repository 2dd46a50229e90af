"""The collectives among ranks that each have a GPU of their own, by NCCL's own wherever it can.

docs/gpus.md has a table of what goes which way. That follows from the operation alone, and
never from a timing. Only reductions depend on ROUNDEL_GPU_ALGORITHM.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._kernels.packing import COPY, PaddedList
from roundel._kernels.reduction import HALF_TYPES, Reduction
from roundel._transport.cuda import nccl
from roundel._transport.cuda.channels import Fill, MessageChannel, Ranges
from roundel._transport.cuda.route import DeviceRoute, flat_stages, shard_chunks
from roundel._transport.hierarchy import narrows, needs_one_stage

# Below this, half types go through NCCL's float32 allreduce: one launch beats half the bytes.
_SMALL_HALF_BYTES = 2**20
# What NCCL cannot reduce, every rank gathers whole if that makes no more than this.
_SMALL_GATHER_BYTES = 2**22


@dataclass
class CollectiveChannel(MessageChannel):
    """A channel that opens no send connection inside a host, where each costs much GPU memory.

    `own` has exactly the channel's ranks. `host` has `neighbours`, the channel's ranks on this
    host, and is None if there is only this one. All outboxes of an exchange are equally long.
    """

    own: nccl.Communicator
    host: nccl.Communicator | None
    neighbours: Sequence[int]

    def exchange(
        self, outbox: Tensor, ranges: Ranges, into: list[Tensor] | None = None
    ) -> list[Tensor]:
        near = set(self.neighbours)

        def far(a: int, b: int) -> tuple[int, int]:
            return (0, 0) if a != b and a in near and b in near else ranges(a, b)

        arrivals = super().exchange(outbox, far, into)
        if self.host:
            for a, theirs in zip(self.neighbours, _allgather(self.host, outbox), strict=True):
                part = theirs[slice(*ranges(a, self.rank))]
                arrivals[a] = into[a].copy_(part) if into else part
        return arrivals

    def share(self, outbox: Tensor) -> list[Tensor]:
        return _allgather(self.own, outbox)

    def scatter(
        self, fill: Fill, dtype: torch.dtype, counts: Sequence[int], op: str
    ) -> list[Tensor]:
        """Inside a host NCCL adds the terms up, in float32 at least, and so there is only one."""
        if op != "sum" or not dtype.is_floating_point or self.own is not self.host:
            return super().scatter(fill, dtype, counts, op)
        wide = torch.promote_types(dtype, torch.float32)
        fill(flat := torch.empty(sum(counts), dtype=wide, device=self.device))
        shard = flat.narrow(0, sum(counts[: self.rank]), counts[self.rank])
        self.own.reducescatter([flat], [counts], [shard], op)
        return [shard] if len(shard) else []

    def gather(self, outbox: Tensor, lengths: Sequence[int]) -> Tensor:
        self.own.allgather([outbox], [lengths], [whole := self.outbox(sum(lengths))])
        return whole


def _allgather(communicator: nccl.Communicator, outbox: Tensor) -> list[Tensor]:
    whole = outbox.new_empty(communicator.size, len(outbox))
    communicator.allgather([outbox], [[len(outbox)] * communicator.size], [whole])
    return list(whole.unbind())


class _NcclReduction(NamedTuple):
    """How NCCL does a reduction: each rank applies `before`, NCCL `op`, and each rank `after`."""

    dtype: torch.dtype  # Of the buffer that NCCL gets.
    op: str
    before: Reduction
    after: Reduction


@lru_cache(maxsize=256)
def _nccl_reduction(
    how: Reduction, source: torch.dtype, target: torch.dtype, size: int, half: torch.dtype | None
) -> _NcclReduction | None:
    """None if NCCL cannot. Half types are reduced in the dtype `half`, or not at all."""
    dtype, op = source if source == target else torch.promote_types(source, target), how.op
    before = Reduction(prescale=how.prescale)
    after = Reduction(divisor=how.divisor, postscale=how.postscale)
    if narrows(how, target) or dtype in HALF_TYPES:
        if half is None:
            return None
        dtype = half
    if dtype in HALF_TYPES and (how.divisor != 1 or dtype != target):
        # A mean cannot overflow, so the terms are divided first.
        before = before._replace(divisor=size)
        after = Reduction(postscale=size / how.divisor * how.postscale)
    if dtype == torch.bool:
        return _NcclReduction(dtype, "max" if op in ("sum", "max") else "min", COPY, COPY)
    if dtype.is_complex:
        possible = op == "sum"
    elif dtype.is_floating_point:
        possible = op in ("sum", "product")  # NCCL's min and max would drop a NaN.
    else:
        possible = dtype in nccl.DTYPES and not needs_one_stage(how, dtype)
    return _NcclReduction(dtype, op, before, after) if possible else None


def _for_nccl(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that NCCL has."""
    if tensor.dtype in nccl.DTYPES:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.view(torch.uint8)


@dataclass(kw_only=True)
class NcclRoute(DeviceRoute):
    communicator: nccl.Communicator
    algorithm: str

    def _plan(
        self, how: Reduction, source: torch.dtype, target: torch.dtype, count: int
    ) -> _NcclReduction | None:
        if self.algorithm == "ordered":
            return None
        half = None
        if self.algorithm == "nccl":
            half = how.wire if narrows(how, target) else target
        elif 2 * count < _SMALL_HALF_BYTES and not narrows(how, target):
            half = torch.float32
        return _nccl_reduction(how, source, target, self.channel.size, half)

    def _needs_packing(
        self, plan: _NcclReduction, source: torch.dtype, target: torch.dtype
    ) -> bool:
        """The answer shapes NCCL's calls, so it may depend only on what the ranks agree on."""
        return not source == plan.dtype == target or plan.before != COPY

    def _scan(self, source: PaddedList, flags: Tensor | None) -> None:
        """Set the flags that packing would have set."""
        flags = self.nonfinite if flags is None else flags
        if flags is not None and source.dtype.is_floating_point:
            self.packer.scan(source, flags)

    def _scale(self, tensor: Tensor, how: Reduction) -> None:
        if how != COPY:
            flat = tensor.as_strided((tensor.numel(),), (1,))
            self.packer.unpack(PaddedList([flat]), 0, [flat], how)

    def reduce(
        self, source: PaddedList, target: PaddedList, how: Reduction, flags: Tensor | None = None
    ) -> None:
        channel, length = self.channel, source.length
        if not length:
            return
        if not (plan := self._plan(how, source.dtype, target.dtype, length)):
            return self._reduce_without_nccl(source, target, how, flags)
        if len(source.tensors) == 1 and not self._needs_packing(plan, source.dtype, target.dtype):
            self._scan(source, flags)
            (given,), (result,) = source.tensors, target.tensors
            self.communicator.allreduce(_for_nccl(given), _for_nccl(result), plan.op)
            return self._scale(result, plan.after)
        step = channel.capacity // plan.dtype.itemsize
        for start in range(0, length, step):
            flat = source.tensors[0].new_empty(min(step, length - start), dtype=plan.dtype)
            self._pack(source, start, plan.before, flags, flat)
            self.communicator.allreduce(data := _for_nccl(flat), data, plan.op)
            self.packer.unpack(target, start, [flat], plan.after)

    def _reduce_without_nccl(
        self, source: PaddedList, target: PaddedList, how: Reduction, flags: Tensor | None
    ) -> None:
        channel, dtype = self.channel, source.dtype
        small = source.length * dtype.itemsize * channel.size <= _SMALL_GATHER_BYTES
        float_sum = how.op == "sum" and dtype.is_floating_point
        if self.algorithm == "ordered" or float_sum or not small:
            return super().reduce(source, target, how, flags)
        stages = flat_stages(how, dtype, target.dtype, channel.size, compress=False)
        fill = partial(self._pack, source, 0, COPY, flags)
        self._reduce_whole(channel, fill, source.length, stages, target, 0)

    def reducescatter(
        self,
        sources: list[Tensor],
        counts: Sequence[Sequence[int]],
        targets: list[Tensor],
        how: Reduction,
    ) -> None:
        dtypes = sources[0].dtype, targets[0].dtype
        if not (plan := self._plan(how, *dtypes, sum(map(sum, counts)))):
            return super().reducescatter(sources, counts, targets, how)
        if not self._needs_packing(plan, *dtypes):
            self._scan(PaddedList(sources), None)
            self._reducescatter_in_nccl(sources, counts, targets, plan.op)
            for target in targets:
                self._scale(target, plan.after)
            return
        for source, row, target in zip(sources, counts, targets, strict=True):
            for at, pieces, lengths in shard_chunks(source, row, self.channel, plan.dtype):
                flat = source.new_empty(sum(lengths), dtype=plan.dtype)
                self._pack(PaddedList(pieces), 0, plan.before, None, flat)
                own = flat.split(lengths)[self.channel.rank]
                self._reducescatter_in_nccl([flat], [lengths], [own], plan.op)
                self.packer.unpack(PaddedList([target]), at, [own], plan.after)

    def _reducescatter_in_nccl(
        self, sources: list[Tensor], counts: Sequence[Sequence[int]], targets: list[Tensor], op: str
    ) -> None:
        if sources[0].is_complex():
            counts = [[2 * count for count in row] for row in counts]
        given, results = list(map(_for_nccl, sources)), list(map(_for_nccl, targets))
        self.communicator.reducescatter(given, counts, results, op)

    def allgather(
        self, sources: list[Tensor], counts: Sequence[Sequence[int]], targets: list[Tensor]
    ) -> None:
        self.communicator.allgather(sources, counts, targets)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        if len(tensors) == 1:
            return self.communicator.broadcast(tensors[0], root)
        channel, padded = self.channel, PaddedList(tensors, raw=True)
        for start in range(0, padded.length, channel.capacity):
            flat = channel.outbox(min(channel.capacity, padded.length - start))
            if channel.rank == root:
                self.packer.pack(padded, start, flat)
            self.communicator.broadcast(flat, root)
            if channel.rank != root:
                self.packer.unpack(padded, start, [flat])
