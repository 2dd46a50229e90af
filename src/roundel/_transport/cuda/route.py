"""The collectives on a device, written once over any fabric.

An allreduce is an all-to-all of cuts, a fold in rank order, and an allgather. That moves as many
bytes as a ring does, but sums half types in float32, and gives an element the same bits wherever
it lies in a fused buffer. Where reading everything is cheap, each rank folds it all instead.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._kernels.packing import ALIGNMENT, COPY, Bundle, Packer, aligned
from roundel._kernels.reduction import Reduction
from roundel._transport.cuda.channels import Fabric, Plan
from roundel._transport.precision import Stages, needs_one_stage, plan_stages
from roundel._transport.tensor_list import as_bytes

_ONE_TRADE_BYTES = 2**19  # Up to this much read from peers, a trade saved is worth more.


class Tiers(NamedTuple):
    """A hierarchy: the first `lanes` ranks of each island carry a cut each between islands."""

    within: Fabric
    across: Fabric | None  # The same lane of every island, if this rank is a lane.
    lanes: int
    sizes: Sequence[int]
    island: int


def _cuts(count: int, parts: int) -> list[int]:
    """The edges of `parts` aligned cuts of `count` elements."""
    step = aligned(-(-count // parts))
    return [min(step * part, count) for part in range(parts + 1)]


def _scattering(edges: Sequence[int], width: int) -> Plan:
    return lambda a, b: (edges[b] * width, edges[b + 1] * width)


def _gathering(edges: Sequence[int], width: int) -> Plan:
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
        fabric: Fabric,
        tiers: Tiers | None,
        packer: Packer,
        compress: bool,
        nonfinite: Tensor | None = None,
    ) -> None:
        self._fabric = fabric
        self._tiers = tiers
        self._packer = packer
        self._shape = fabric.size, fabric.capacity, compress
        self._nonfinite = nonfinite

    def _pack(
        self, source: Bundle, start: int, how: Reduction, flags: Tensor | None, flat: Tensor
    ) -> None:
        if flags is None and flat.is_floating_point():
            flags = self._nonfinite
        self._packer.pack(source, start, flat, how, flags)

    def allreduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> None:
        source = Bundle(sources)
        target = source if all(map(operator.is_, sources, targets)) else Bundle(targets)
        self.reduce(source, target, how)

    def reduce(
        self, source: Bundle, target: Bundle, how: Reduction, flags: Tensor | None = None
    ) -> None:
        """An allreduce. `flags` has a word for each source, to set if it is sent as not finite."""
        if self._tiers and not needs_one_stage(how, source.dtype):
            return self._allreduce_in_tiers(self._tiers, source, target, how, flags)
        stages, step = _flat_plan(how, source.dtype, target.dtype, *self._shape)
        for start in range(0, source.length, step):
            fill = functools.partial(self._pack, source, start, stages.within, flags)
            count = min(step, source.length - start)
            self._reduce(self._fabric, fill, count, stages, target, start)

    def _reduce(
        self,
        fabric: Fabric,
        fill: Callable[[Tensor], None],
        count: int,
        stages: Stages,
        target: Bundle,
        start: int,
    ) -> None:
        """Reduce the `count` elements that each rank's `fill` gives, into `target` at `start`."""
        wire, result, unpack = stages.wire, stages.result, self._packer.unpack
        length = count * wire.itemsize
        outbox = fabric.outbox(length)
        fill(own := outbox.view(wire))
        # A result that is narrowed to travel has other bits, so then the length must not decide.
        small = length * fabric.size <= _ONE_TRADE_BYTES and not stages.widen
        if fabric.free or fabric.size <= 2 or small:
            terms = fabric.trade(outbox, lambda a, b: (0, length))
            terms = [own if term is outbox else term.view(wire) for term in terms]
            return unpack(target, start, terms, stages.whole, stages.weights)

        edges = _cuts(count, fabric.size)
        terms = fabric.trade(outbox, _scattering(edges, wire.itemsize))
        outbox = fabric.outbox(len(terms[0]) // wire.itemsize * result.itemsize)
        if len(outbox):
            terms = [term.view(wire) for term in terms]
            unpack(Bundle([outbox.view(result)]), 0, terms, stages.across, stages.weights)
        whole = outbox.new_empty(count * result.itemsize)
        places = list(whole.tensor_split([edge * result.itemsize for edge in edges[1:-1]]))
        fabric.trade(outbox, _gathering(edges, result.itemsize), places)
        unpack(target, start, [whole.view(result)], stages.widen or COPY)

    def _allreduce_in_tiers(
        self, tiers: Tiers, source: Bundle, target: Bundle, how: Reduction, flags: Tensor | None
    ) -> None:
        within, across, unpack = tiers.within, tiers.across, self._packer.unpack
        stages = plan_stages(how, source.dtype, target.dtype, tiers.sizes, tiers.island)

        def fill(terms: list[Tensor], flat: Tensor) -> None:
            unpack(Bundle([flat]), 0, [term.view(source.dtype) for term in terms], stages.within)

        step = _step(within.capacity, source.dtype, stages.wire, target.dtype)
        for start in range(0, source.length, step):
            count = min(step, source.length - start)
            edges = _cuts(count, tiers.lanes) + [count] * (within.size - tiers.lanes)
            outbox = within.outbox(count * source.dtype.itemsize)
            self._pack(source, start, COPY, flags, outbox.view(source.dtype))
            terms = within.trade(outbox, _scattering(edges, source.dtype.itemsize))
            share = edges[within.rank + 1] - edges[within.rank]
            outbox = within.outbox(share * target.dtype.itemsize)
            if across and share:
                own = Bundle([outbox.view(target.dtype)])
                self._reduce(across, functools.partial(fill, terms), share, stages, own, 0)
            results = within.trade(outbox, _gathering(edges, target.dtype.itemsize))
            for edge, result in zip(edges, results, strict=False):
                if len(result):
                    unpack(target, start + edge, [result.view(target.dtype)])

    def reducescatter(
        self, source: Tensor, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        fabric = self._fabric
        stages, _ = _flat_plan(how, source.dtype, target.dtype, *self._shape)
        cuts, width = source.view(-1).split_with_sizes(list(counts)), stages.wire.itemsize
        step = min(_step(fabric.capacity // fabric.size, stages.wire), aligned(max(counts))) or 1

        def plan(at: int, a: int, b: int) -> tuple[int, int]:
            return b * step * width, (b * step + _clip(counts[b], at, step)) * width

        for at in range(0, max(counts), step):
            outbox = fabric.outbox(fabric.size * step * width)
            pieces = Bundle([cut[at : at + step] for cut in cuts], stride=step)
            self._pack(pieces, 0, stages.within, None, outbox.view(stages.wire))
            terms = fabric.trade(outbox, functools.partial(plan, at))
            terms = [_typed(term, stages.wire) for term in terms]
            self._packer.unpack(Bundle([target]), at, terms, stages.whole, stages.weights)

    def allgather(self, source: Tensor, counts: Sequence[int], target: Tensor) -> None:
        fabric, own = self._fabric, as_bytes(source)
        lengths = [count * source.itemsize for count in counts]
        cuts = as_bytes(target).split_with_sizes(lengths)
        for at in range(0, max(lengths), fabric.capacity):
            places = [cut[at : at + fabric.capacity] for cut in cuts]
            piece = own[at : at + fabric.capacity]
            edges = [0, *accumulate(map(len, places))]
            fabric.trade(fabric.outbox(len(piece)).copy_(piece), _gathering(edges, 1), places)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        fabric, bundle = self._fabric, Bundle(tensors, raw=True)
        sending = fabric.rank == root

        def scatter(edges: Sequence[int], a: int, b: int) -> tuple[int, int]:
            return (edges[b], edges[b + 1]) if a == root else (0, 0)

        def gather(edges: Sequence[int], a: int, b: int) -> tuple[int, int]:
            return 0, 0 if b == root else edges[a + 1] - edges[a]

        def direct(length: int, a: int, b: int) -> tuple[int, int]:
            return 0, length if a == root else 0

        for start in range(0, bundle.length if fabric.size > 1 else 0, fabric.capacity):
            length = min(fabric.capacity, bundle.length - start)
            outbox = fabric.outbox(length if sending else 0)
            self._packer.pack(bundle, start, outbox)
            if fabric.free or fabric.size == 2 or length * fabric.size <= _ONE_TRADE_BYTES:
                whole = fabric.trade(outbox, functools.partial(direct, length))[root]
            else:  # Each rank passes one cut on, so that the root sends everything only once.
                edges = _cuts(length, fabric.size)
                cut = fabric.trade(outbox, functools.partial(scatter, edges))[root]
                whole = cut.new_empty(0 if sending else length)
                places = list(whole.tensor_split(edges[1:-1]))
                outbox = fabric.outbox(len(cut)).copy_(cut)
                fabric.trade(outbox, functools.partial(gather, edges), places)
            if not sending:
                self._packer.unpack(bundle, start, [whole])

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], target: Tensor) -> None:
        fabric, width = self._fabric, source.itemsize
        outgoing = as_bytes(source).split_with_sizes([n * width for n in counts[fabric.rank]])
        incoming = as_bytes(target).split_with_sizes([row[fabric.rank] * width for row in counts])
        most = max(map(max, counts)) * width
        step = min(_step(fabric.capacity // fabric.size, torch.uint8), aligned(most)) or 1

        def plan(at: int, a: int, b: int) -> tuple[int, int]:
            return b * step, b * step + _clip(counts[a][b] * width, at, step)

        for at in range(0, most, step):
            outbox = fabric.outbox(fabric.size * step)
            pieces = Bundle([cut[at : at + step] for cut in outgoing], stride=step)
            self._packer.pack(pieces, 0, outbox)
            places = [cut[at : at + step] for cut in incoming]
            fabric.trade(outbox, functools.partial(plan, at), places)

    def abort(self) -> None:
        """The waits are in what the fabrics were made from, and are ended there."""
