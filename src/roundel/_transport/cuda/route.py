"""The collectives on a device, written once over any channel.

An allreduce is an all-to-all of shards, a sum in rank order, and an allgather. That moves as many
bytes as a ring does, but sums half types in float32, and gives an element the same bits wherever
it lies in a fused buffer. Where reading everything is cheap, each rank sums it all instead.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._kernels.packing import ALIGNMENT, COPY, Packer, PaddedList, aligned
from roundel._kernels.reduction import Reduction
from roundel._transport.cuda.channels import Channel, Ranges
from roundel._transport.precision import Stages, needs_one_stage, plan_stages
from roundel._transport.tensor_list import as_bytes

_ONE_EXCHANGE_BYTES = 2**19  # Up to this much read from peers, an exchange saved is worth more.


class Hierarchy(NamedTuple):
    """A node is a host or a shared GPU. Its first `rails` ranks each send a shard between nodes."""

    within: Channel
    across: Channel | None  # The same rail of every node, if this rank is a rail.
    rails: int
    sizes: Sequence[int]
    node: int


def _shard_edges(count: int, parts: int) -> list[int]:
    """The edges of `parts` aligned shards of `count` elements."""
    step = aligned(-(-count // parts))
    return [min(step * part, count) for part in range(parts + 1)]


def _scattering(edges: Sequence[int], width: int) -> Ranges:
    return lambda a, b: (edges[b] * width, edges[b + 1] * width)


def _gathering(edges: Sequence[int], width: int) -> Ranges:
    return lambda a, b: (0, (edges[a + 1] - edges[a]) * width)


def _step(capacity: int, *dtypes: torch.dtype) -> int:
    """How many elements fit in `capacity` bytes, whichever dtype they have."""
    return capacity // max(dtype.itemsize for dtype in dtypes) // ALIGNMENT * ALIGNMENT


@functools.lru_cache(maxsize=256)
def _flat_plan(
    how: Reduction,
    source: torch.dtype,
    target: torch.dtype,
    size: int,
    capacity: int,
    compress: bool,
) -> tuple[Stages, int]:
    """The stages of a reduction without a hierarchy, and how many elements travel at a time."""
    narrows = how.wire and how.op == "sum" and target.is_floating_point and target.itemsize > 2
    if narrows and compress:
        stages = plan_stages(how, source, target, [1] * size, 0)
    else:
        stages = Stages(COPY, source, (), how, how, target, None)
    return stages, _step(capacity, stages.wire, stages.result)


def _typed(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.view(dtype) if data.numel() else data.new_empty(0, dtype=dtype)


def _clip(count: int, at: int, step: int) -> int:
    return max(min(count - at, step), 0)


class DeviceRoute:
    """`compress` is False if all ranks are on one device.

    `nonfinite`, if given, is set when this rank sends an infinity or a NaN into a reduction.
    """

    def __init__(
        self,
        channel: Channel,
        hierarchy: Hierarchy | None,
        packer: Packer,
        compress: bool,
        nonfinite: Tensor | None = None,
    ) -> None:
        self._channel = channel
        self._hierarchy = hierarchy
        self._packer = packer
        self._shape = channel.size, channel.capacity, compress
        self._nonfinite = nonfinite

    def _pack(
        self, source: PaddedList, start: int, how: Reduction, flags: Tensor | None, flat: Tensor
    ) -> None:
        if flags is None and flat.is_floating_point():
            flags = self._nonfinite
        self._packer.pack(source, start, flat, how, flags)

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        source = PaddedList(sources)
        target = source if all(map(operator.is_, sources, targets)) else PaddedList(targets)
        self.reduce(source, target, how)

    def reduce(
        self, source: PaddedList, target: PaddedList, how: Reduction, flags: Tensor | None = None
    ) -> None:
        """An allreduce. `flags` has a word for each source, to set if it is sent as not finite."""
        if self._hierarchy and not needs_one_stage(how, source.dtype):
            return self._allreduce_by_hierarchy(self._hierarchy, source, target, how, flags)
        stages, step = _flat_plan(how, source.dtype, target.dtype, *self._shape)
        for start in range(0, source.length, step):
            fill = functools.partial(self._pack, source, start, stages.within, flags)
            count = min(step, source.length - start)
            self._reduce(self._channel, fill, count, stages, target, start)

    def _reduce(
        self,
        channel: Channel,
        fill: Callable[[Tensor], None],
        count: int,
        stages: Stages,
        target: PaddedList,
        start: int,
    ) -> None:
        """Reduce the `count` elements that each rank's `fill` gives, into `target` at `start`."""
        wire, result, unpack = stages.wire, stages.result, self._packer.unpack
        length = count * wire.itemsize
        outbox = channel.outbox(length)
        fill(own := outbox.view(wire))
        # A result that is narrowed to travel has other bits, so then the length must not decide.
        small = length * channel.size <= _ONE_EXCHANGE_BYTES and not stages.widen
        if channel.free or channel.size <= 2 or small:
            terms = channel.exchange(outbox, lambda a, b: (0, length))
            terms = [own if term is outbox else term.view(wire) for term in terms]
            return unpack(target, start, terms, stages.whole, stages.weights)

        edges = _shard_edges(count, channel.size)
        terms = channel.exchange(outbox, _scattering(edges, wire.itemsize))
        outbox = channel.outbox(len(terms[0]) // wire.itemsize * result.itemsize)
        if len(outbox):
            terms = [term.view(wire) for term in terms]
            unpack(PaddedList([outbox.view(result)]), 0, terms, stages.across, stages.weights)
        whole = outbox.new_empty(count * result.itemsize)
        places = list(whole.tensor_split([edge * result.itemsize for edge in edges[1:-1]]))
        channel.exchange(outbox, _gathering(edges, result.itemsize), places)
        unpack(target, start, [whole.view(result)], stages.widen or COPY)

    def _allreduce_by_hierarchy(
        self,
        hierarchy: Hierarchy,
        source: PaddedList,
        target: PaddedList,
        how: Reduction,
        flags: Tensor | None,
    ) -> None:
        within, across, unpack = hierarchy.within, hierarchy.across, self._packer.unpack
        stages = plan_stages(how, source.dtype, target.dtype, hierarchy.sizes, hierarchy.node)

        def fill(terms: list[Tensor], flat: Tensor) -> None:
            unpack(
                PaddedList([flat]), 0, [term.view(source.dtype) for term in terms], stages.within
            )

        step = _step(within.capacity, source.dtype, stages.wire, target.dtype)
        for start in range(0, source.length, step):
            count = min(step, source.length - start)
            edges = _shard_edges(count, hierarchy.rails) + [count] * (within.size - hierarchy.rails)
            outbox = within.outbox(count * source.dtype.itemsize)
            self._pack(source, start, COPY, flags, outbox.view(source.dtype))
            terms = within.exchange(outbox, _scattering(edges, source.dtype.itemsize))
            share = edges[within.rank + 1] - edges[within.rank]
            outbox = within.outbox(share * target.dtype.itemsize)
            if across and share:
                own = PaddedList([outbox.view(target.dtype)])
                self._reduce(across, functools.partial(fill, terms), share, stages, own, 0)
            results = within.exchange(outbox, _gathering(edges, target.dtype.itemsize))
            for edge, result in zip(edges, results, strict=False):
                if len(result):
                    unpack(target, start + edge, [result.view(target.dtype)])

    def reducescatter(
        self, source: Tensor, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        channel = self._channel
        stages, _ = _flat_plan(how, source.dtype, target.dtype, *self._shape)
        shards, width = source.view(-1).split_with_sizes(list(counts)), stages.wire.itemsize
        step = min(_step(channel.capacity // channel.size, stages.wire), aligned(max(counts))) or 1

        def ranges(at: int, a: int, b: int) -> tuple[int, int]:
            return b * step * width, (b * step + _clip(counts[b], at, step)) * width

        for at in range(0, max(counts), step):
            outbox = channel.outbox(channel.size * step * width)
            pieces = PaddedList([cut[at : at + step] for cut in shards], stride=step)
            self._pack(pieces, 0, stages.within, None, outbox.view(stages.wire))
            terms = channel.exchange(outbox, functools.partial(ranges, at))
            terms = [_typed(term, stages.wire) for term in terms]
            self._packer.unpack(PaddedList([target]), at, terms, stages.whole, stages.weights)

    def allgather(self, source: Tensor, counts: Sequence[int], target: Tensor) -> None:
        channel, own = self._channel, as_bytes(source)
        lengths = [count * source.itemsize for count in counts]
        shards = as_bytes(target).split_with_sizes(lengths)
        for at in range(0, max(lengths), channel.capacity):
            places = [cut[at : at + channel.capacity] for cut in shards]
            piece = own[at : at + channel.capacity]
            edges = [0, *accumulate(map(len, places))]
            channel.exchange(channel.outbox(len(piece)).copy_(piece), _gathering(edges, 1), places)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        channel, padded = self._channel, PaddedList(tensors, raw=True)
        sending = channel.rank == root

        def scatter(edges: Sequence[int], a: int, b: int) -> tuple[int, int]:
            return (edges[b], edges[b + 1]) if a == root else (0, 0)

        def gather(edges: Sequence[int], a: int, b: int) -> tuple[int, int]:
            return 0, 0 if b == root else edges[a + 1] - edges[a]

        def direct(length: int, a: int, b: int) -> tuple[int, int]:
            return 0, length if a == root else 0

        for start in range(0, padded.length if channel.size > 1 else 0, channel.capacity):
            length = min(channel.capacity, padded.length - start)
            outbox = channel.outbox(length if sending else 0)
            self._packer.pack(padded, start, outbox)
            if channel.free or channel.size == 2 or length * channel.size <= _ONE_EXCHANGE_BYTES:
                whole = channel.exchange(outbox, functools.partial(direct, length))[root]
            else:  # Each rank passes one shard on, so that the root sends everything only once.
                edges = _shard_edges(length, channel.size)
                cut = channel.exchange(outbox, functools.partial(scatter, edges))[root]
                whole = cut.new_empty(0 if sending else length)
                places = list(whole.tensor_split(edges[1:-1]))
                outbox = channel.outbox(len(cut)).copy_(cut)
                channel.exchange(outbox, functools.partial(gather, edges), places)
            if not sending:
                self._packer.unpack(padded, start, [whole])

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], target: Tensor) -> None:
        channel, width = self._channel, source.itemsize
        outgoing = as_bytes(source).split_with_sizes([n * width for n in counts[channel.rank]])
        incoming = as_bytes(target).split_with_sizes([row[channel.rank] * width for row in counts])
        most = max(map(max, counts)) * width
        step = min(_step(channel.capacity // channel.size, torch.uint8), aligned(most)) or 1

        def ranges(at: int, a: int, b: int) -> tuple[int, int]:
            return b * step, b * step + _clip(counts[a][b] * width, at, step)

        for at in range(0, most, step):
            outbox = channel.outbox(channel.size * step)
            pieces = PaddedList([cut[at : at + step] for cut in outgoing], stride=step)
            self._packer.pack(pieces, 0, outbox)
            places = [cut[at : at + step] for cut in incoming]
            channel.exchange(outbox, functools.partial(ranges, at), places)

    def abort(self) -> None:
        """The waits are in what the channels were made from, and are ended there."""
