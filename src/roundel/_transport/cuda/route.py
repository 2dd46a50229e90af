"""The collectives on a device, written once over any channel.

This is the algorithm `ordered`. An allreduce is an all-to-all of shards, a sum in rank order, and
an allgather. That sums half types in float32, and gives an element the same bits wherever it lies
in a fused buffer. Where reading everything is cheap, each rank sums it all instead.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._kernels.packing import ALIGNMENT, COPY, Packer, PaddedList, aligned
from roundel._kernels.reduction import Reduction
from roundel._transport.cuda.channels import Channel, Fill, SendRecv
from roundel._transport.hierarchy import Hierarchy, Stages, narrows, needs_one_stage, plan_stages
from roundel._transport.tensor_list import as_bytes

_ONE_EXCHANGE_BYTES = 2**19  # Up to this much read from peers, an exchange saved is worth more.


class Levels(NamedTuple):
    """A hierarchy, with its channels."""

    plan: Hierarchy
    within: Channel  # This rank's node.
    across: Channel | None  # Its rail, if it is on one.
    send_recv: SendRecv | None  # If every rank can send to every other.


def _shard(count: int, parts: int) -> int:
    """The length of `parts` equal and aligned shards that cover `count` elements."""
    return aligned(-(-count // parts))


def _step(capacity: int, parts: int, *dtypes: torch.dtype) -> int:
    """The length of the longest such shards that fit in `capacity` bytes, in any of `dtypes`."""
    return capacity // parts // max(dtype.itemsize for dtype in dtypes) // ALIGNMENT * ALIGNMENT


@lru_cache(maxsize=256)
def flat_stages(
    how: Reduction, source: torch.dtype, target: torch.dtype, size: int, compress: bool
) -> Stages:
    """The stages of a reduction without a hierarchy."""
    if compress and narrows(how, target):
        return plan_stages(how, source, target, [1] * size, 0)._replace(weights=())
    return Stages(COPY, source, (), how, how, target, None)


def shard_chunks(
    source: Tensor, counts: Sequence[int], channel: Channel, *dtypes: torch.dtype
) -> Iterator[tuple[int, list[Tensor], list[int]]]:
    """Split a reduce-scatter into chunks that fit an outbox.

    Gives each one's offset in the shards, its piece of every shard, and their aligned lengths.
    """
    shards = source.view(-1).split_with_sizes(list(counts))
    step = _step(channel.capacity, len(counts), *dtypes)
    for at in range(0, max(counts), step):
        pieces = [shard[at : at + step] for shard in shards]
        yield at, pieces, [aligned(len(piece)) for piece in pieces]


@dataclass
class DeviceRoute:
    channel: Channel  # Of all ranks.
    levels: Levels | None
    packer: Packer
    compress: bool  # False if all ranks are on one device.
    nonfinite: Tensor | None = None  # Set when this rank sends an infinity or a NaN into a sum.

    def _pack(
        self, source: PaddedList, start: int, how: Reduction, flags: Tensor | None, flat: Tensor
    ) -> None:
        if flags is None and flat.is_floating_point():
            flags = self.nonfinite
        self.packer.pack(source, start, flat, how, flags)

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        source = PaddedList(sources)
        target = source if all(map(operator.is_, sources, targets)) else PaddedList(targets)
        self.reduce(source, target, how)

    def reduce(
        self, source: PaddedList, target: PaddedList, how: Reduction, flags: Tensor | None = None
    ) -> None:
        """An allreduce. `flags` has a word for each source, to set if it is sent as not finite."""
        if self.levels and not needs_one_stage(how, source.dtype):
            return self._allreduce_by_levels(source, target, how, flags)
        channel = self.channel
        stages = flat_stages(how, source.dtype, target.dtype, channel.size, self.compress)
        step = _step(channel.capacity, channel.size, stages.wire, stages.result) * channel.size
        for start in range(0, source.length, step):
            fill = partial(self._pack, source, start, stages.within, flags)
            self._reduce(channel, fill, min(step, source.length - start), stages, target, start)

    def _reduce(
        self, channel: Channel, fill: Fill, count: int, stages: Stages, target: PaddedList, at: int
    ) -> None:
        """Reduce the `count` elements that each rank's `fill` gives, into `target` from `at` on."""
        wire, result, unpack = stages.wire, stages.result, self.packer.unpack
        # A result that is narrowed to travel has other bits, so then the length must not decide.
        # Nor does it between nodes, where bytes cost the most.
        small = count * wire.itemsize * channel.size <= _ONE_EXCHANGE_BYTES
        if channel.free or channel.size <= 2 or (small and not stages.widen and not self.levels):
            return self._reduce_whole(channel, fill, count, stages, target, at)
        shard = _shard(count, channel.size)
        terms = channel.scatter(fill, wire, [shard] * channel.size, stages.whole.op)
        outbox = channel.outbox(shard * result.itemsize)
        unpack(PaddedList([outbox.view(result)]), 0, terms, stages.across, stages.weights)
        whole = channel.gather(outbox, [len(outbox)] * channel.size).view(result)
        unpack(target, at, [whole], stages.widen or COPY)

    def _reduce_whole(
        self, channel: Channel, fill: Fill, count: int, stages: Stages, target: PaddedList, at: int
    ) -> None:
        """As `_reduce`, in one exchange: every rank reads all of the data."""
        outbox = channel.outbox(count * stages.wire.itemsize)
        fill(own := outbox.view(stages.wire))
        terms = [own if t is outbox else t.view(stages.wire) for t in channel.share(outbox)]
        self.packer.unpack(target, at, terms, stages.whole, stages.weights)

    def _allreduce_by_levels(
        self, source: PaddedList, target: PaddedList, how: Reduction, flags: Tensor | None
    ) -> None:
        assert self.levels
        (plan, within, across, _), dtype, unpack = self.levels, target.dtype, self.packer.unpack
        stages = plan.stages(how, source.dtype, dtype)

        def sum_in_node(terms: list[Tensor], flat: Tensor) -> None:
            unpack(PaddedList([flat]), 0, terms, stages.within)

        step = _step(within.capacity, plan.rails, source.dtype, stages.wire, dtype) * plan.rails
        for start in range(0, source.length, step):
            shard = _shard(min(step, source.length - start), plan.rails)
            counts = [shard] * plan.rails + [0] * (within.size - plan.rails)
            fill = partial(self._pack, source, start, COPY, flags)
            terms = within.scatter(fill, source.dtype, counts, how.op)
            outbox = within.outbox(counts[plan.index] * dtype.itemsize)
            if across:
                own = PaddedList([outbox.view(dtype)])
                self._reduce(across, partial(sum_in_node, terms), shard, stages, own, 0)
            whole = within.gather(outbox, [count * dtype.itemsize for count in counts])
            unpack(target, start, [whole.view(dtype)])

    def reducescatter(
        self,
        sources: list[Tensor],
        counts: Sequence[Sequence[int]],
        targets: list[Tensor],
        how: Reduction,
    ) -> None:
        run = self._reducescatter
        if self.levels and self.levels.send_recv and not needs_one_stage(how, sources[0].dtype):
            run = self._reducescatter_by_levels
        for source, row, target in zip(sources, counts, targets, strict=True):
            run(source, row, PaddedList([target]), how)

    def _reducescatter(
        self, source: Tensor, counts: Sequence[int], target: PaddedList, how: Reduction
    ) -> None:
        channel = self.channel
        stages = flat_stages(how, source.dtype, target.dtype, channel.size, self.compress)
        for at, pieces, lengths in shard_chunks(source, counts, channel, stages.wire):
            fill = partial(self._pack, PaddedList(pieces), 0, stages.within, None)
            if terms := channel.scatter(fill, stages.wire, lengths, how.op):
                self.packer.unpack(target, at, terms, stages.whole)

    def _reducescatter_by_levels(
        self, source: Tensor, counts: Sequence[int], target: PaddedList, how: Reduction
    ) -> None:
        """In each node, a rank's agent reduces that rank's shard, and sends it there."""
        assert self.levels and self.levels.send_recv
        (plan, within, _, _), rank = self.levels, self.channel.rank
        stages, served = plan.stages(how, source.dtype, target.dtype), plan.served[plan.index]
        for at, pieces, lengths in shard_chunks(source, counts, within, source.dtype, stages.wire):
            by_agent = PaddedList([pieces[r] for ranks in plan.served for r in ranks])
            totals = [sum(lengths[r] for r in ranks) for ranks in plan.served]
            fill = partial(self._pack, by_agent, 0, COPY, None)
            sums = source.new_empty(totals[plan.index], dtype=stages.wire)
            if terms := within.scatter(fill, source.dtype, totals, how.op):
                self.packer.unpack(PaddedList([sums]), 0, terms, stages.within)
            parts = dict(zip(served, sums.split([lengths[r] for r in served]), strict=True))
            terms = list(sums.new_empty(len(plan.nodes), lengths[rank]).unbind())
            terms[plan.node] = parts.pop(rank)
            arrivals = [(t, plan.agent(n, rank)) for n, t in enumerate(terms) if n != plan.node]
            sends = [(part, r) for r, part in parts.items() if len(part)]
            self.levels.send_recv(sends, arrivals if lengths[rank] else [])
            self.packer.unpack(target, at, terms, stages.whole, stages.weights)

    def allgather(
        self, sources: list[Tensor], counts: Sequence[Sequence[int]], targets: list[Tensor]
    ) -> None:
        for source, row, target in zip(sources, counts, targets, strict=True):
            self._allgather(source, row, target)

    def _allgather(self, source: Tensor, counts: Sequence[int], target: Tensor) -> None:
        channel, own = self.channel, as_bytes(source)
        lengths = [count * source.itemsize for count in counts]
        shards = as_bytes(target).split_with_sizes(lengths)

        def ranges(places: list[Tensor], a: int, b: int) -> tuple[int, int]:
            return 0, len(places[a])

        for at in range(0, max(lengths), channel.capacity):
            places = [shard[at : at + channel.capacity] for shard in shards]
            outbox = channel.outbox(len(places[channel.rank]))
            outbox.copy_(own[at : at + channel.capacity])
            channel.exchange(outbox, partial(ranges, places), places)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        channel, padded = self.channel, PaddedList(tensors, raw=True)
        size, sending = channel.size, channel.rank == root

        def from_root(length: int, stride: int, a: int, b: int) -> tuple[int, int]:
            return (b * stride, b * stride + length) if a == root else (0, 0)

        step = _step(channel.capacity, size, torch.uint8) * size
        for start in range(0, padded.length if size > 1 else 0, step):
            shard = _shard(min(step, padded.length - start), size)
            outbox = channel.outbox(shard * size if sending else 0)
            self.packer.pack(padded, start, outbox)
            if channel.free or size == 2 or shard * size**2 <= _ONE_EXCHANGE_BYTES:
                whole = channel.exchange(outbox, partial(from_root, shard * size, 0))[root]
            else:  # Each rank passes one shard on, so that the root sends everything only twice.
                part = channel.exchange(outbox, partial(from_root, shard, shard))[root]
                whole = channel.gather(channel.outbox(shard).copy_(part), [shard] * size)
            if not sending:
                self.packer.unpack(padded, start, [whole])

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], target: Tensor) -> None:
        channel, width = self.channel, source.itemsize
        outgoing = as_bytes(source).split_with_sizes([n * width for n in counts[channel.rank]])
        incoming = as_bytes(target).split_with_sizes([row[channel.rank] * width for row in counts])
        most = max(map(max, counts)) * width
        step = min(_step(channel.capacity, channel.size, torch.uint8), aligned(most)) or 1

        def ranges(at: int, a: int, b: int) -> tuple[int, int]:
            return b * step, b * step + max(min(counts[a][b] * width - at, step), 0)

        for at in range(0, most, step):
            outbox = channel.outbox(channel.size * step)
            pieces = PaddedList([part[at : at + step] for part in outgoing], stride=step)
            self.packer.pack(pieces, 0, outbox)
            places = [part[at : at + step] for part in incoming]
            channel.exchange(outbox, partial(ranges, at), places)

    def abort(self) -> None:
        """The waits are in what the channels were made from, and are ended there."""
