"""Sums that cross between hosts at 8 or 4 bits, with error feedback.

The ranks of a host first add up their values exactly. Each *slice* of the data has an owner, to
which the other hosts send their sums of it, rounded. The owner adds these to its own host's sum in
float32. That completes a reduce-scatter. In an allreduce the owner then rounds the total and sends
it back, and every rank, the owner too, takes its result from those same bytes.

A rank rounds each element of its share once: on the way out, or as the owner on the way back. So
one residual, as long as that share, serves both directions. Sums are scaled before they are
rounded, which keeps the residual in the units of the result.

The GPUs use the same route, through `cuda/quantized.py`.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from roundel._kernels import native
from roundel._kernels.quantize import Format, dequantize, quantize
from roundel._kernels.reduction import Reduction
from roundel._kernels.residual import Residual
from roundel._transport.base import Counts
from roundel._transport.cpu.links import Link
from roundel._transport.cpu.pipeline import LAG, Pipeline, Scratch, Steps
from roundel._transport.cpu.shared import HostLevel
from roundel._transport.hierarchy import Hierarchy
from roundel._transport.tensor_list import TensorList, even_counts

_PARTIAL, _RESULT = 5, 6  # Tags.

Chunk = Callable[[Scratch], Steps]


class Task(NamedTuple):
    """One operation's tensors of one floating dtype."""

    sources: list[Tensor]
    targets: list[Tensor]
    residual: Residual
    part: int = 0  # Tells apart the tasks that share a residual.
    counts: Counts | None = None  # Those of a reduce-scatter, or None for an allreduce.


class Quantizing(Protocol):
    def reduce(self, tasks: Sequence[Task], how: Reduction, form: Format) -> None:
        """Run the tasks. No result depends on which others are in the list."""


class _Feedback(NamedTuple):
    """A residual in use, from the place `start` on."""

    before: Tensor | None
    after: Tensor
    form: Format
    start: int = 0

    def quantize(self, values: Tensor, packet: Tensor, at: int) -> None:
        place = slice(self.start + at, self.start + at + values.numel())
        before = None if self.before is None else self.before[place]
        quantize(values, before, self.after[place], packet, self.form)


class QuantizedRoute:
    """A slice has up to `slice_length` elements, and a chunk up to `chunk_length`."""

    def __init__(
        self,
        plan: Hierarchy,
        local: HostLevel,
        link: Link,
        device: torch.device,
        slice_length: int,
        chunk_length: int,
    ) -> None:
        self._plan, self._local, self._link, self._device = plan, local, link, device
        self._rank = plan.nodes[plan.node][plan.index]
        self._slice_length, self._chunk_length = slice_length, chunk_length
        self._pipeline = Pipeline(device)
        self._identity = _digest(plan.nodes, self._rank, plan.rails, slice_length, chunk_length)

    def reduce(self, tasks: Sequence[Task], how: Reduction, form: Format) -> None:
        # One pipeline runs through all tasks, so that the link does not idle between them.
        chunks: list[Chunk] = []
        for task in tasks:
            split = self._allreduce if task.counts is None else self._reducescatter
            chunks += split(task, how, form)
        self._pipeline.run(lambda number, scratch: chunks[number](scratch), range(len(chunks)))

    def _step(self, slices: int, form: Format) -> int:
        """The length of a slice, when a chunk has that many."""
        return form.padded(max(min(self._slice_length, self._chunk_length // slices), 1))

    def _padded(self, tensors: Sequence[Tensor], form: Format, *, written: bool) -> TensorList:
        """Each tensor begins a block, so that none gets the scale of another's larger values."""
        padding = torch.zeros(form.block, dtype=tensors[0].dtype, device=self._device)
        pieces = []
        for tensor in tensors:
            pieces.append(tensor)
            if missing := -tensor.numel() % form.block:
                # On a GPU, pieces are written in parallel, and so must not share memory.
                pieces.append(padding.new_empty(missing) if written else padding[:missing])
        return TensorList(pieces)

    def _feedback(self, task: Task, length: int, form: Format) -> _Feedback:
        lengths = list(map(Tensor.numel, task.sources))
        layout = _digest(self._identity, form.block, task.part, lengths, task.counts)
        return _Feedback(*task.residual.advance(layout, length, self._device), form)

    def _allreduce(self, task: Task, how: Reduction, form: Format) -> Iterator[Chunk]:
        plan, hosts = self._plan, len(self._plan.nodes)
        source = self._padded(task.sources, form, written=False)
        target = self._padded(task.targets, form, written=True)
        per_rail = hosts * self._step(hosts * plan.rails, form)
        shares = {}  # For the start of each chunk, how much of it each rank of this host takes.
        for start in range(0, source.length, per_rail * plan.rails):
            length = min(per_rail * plan.rails, source.length - start)
            used = -(-length // per_rail)
            shares[start] = _split(length, used, form) + [0] * (plan.sizes[plan.node] - used)
        *places, length = 0, *accumulate(counts[plan.index] for counts in shares.values())
        feedback = self._feedback(task, length, form)
        for place, (start, counts) in zip(places, shares.items(), strict=True):
            arguments = source, target, start, counts, how, feedback._replace(start=place)
            yield functools.partial(self._allreduce_chunk, *arguments)

    def _allreduce_chunk(
        self,
        source: TensorList,
        target: TensorList,
        start: int,
        counts: list[int],
        how: Reduction,
        feedback: _Feedback,
        scratch: Scratch,
    ) -> Steps:
        form, index = feedback.form, self._plan.index
        sums = scratch.take(torch.float32, counts[index])
        self._local.scatter_reduced(source, start, counts, sums, how)
        sizes = list(map(form.nbytes, counts))
        packet = scratch.take(torch.uint8, sum(sizes))
        share = packet.split_with_sizes(sizes)[index]
        # A rank without a share only keeps in step with the others.
        yield from self._along_rail(sums, share, feedback, scratch) if len(sums) else LAG * 2
        self._local.gather_into(share, sizes, TensorList([packet]), 0)
        _dequantize_into(packet, target, start, sum(counts), form)

    def _along_rail(
        self, sums: Tensor, result: Tensor, feedback: _Feedback, scratch: Scratch
    ) -> Steps:
        """Write to `result` the packet of the total of all hosts' `sums`."""
        plan, link, form, own = self._plan, self._link, feedback.form, self._plan.node
        slices = _split(len(sums), len(plan.rail), form)
        sizes, first = list(map(form.nbytes, slices)), sum(slices[:own])
        last = first + slices[own]
        outgoing = scratch.take(torch.uint8, len(result))
        feedback.quantize(sums[:first], outgoing[: form.nbytes(first)], 0)
        feedback.quantize(sums[last:], outgoing[form.nbytes(last) :], last)
        packets, results = outgoing.split_with_sizes(sizes), result.split_with_sizes(sizes)
        terms = scratch.take(torch.uint8, len(plan.others), sizes[own])
        there: list[Any] = []
        back: list[Any] = []
        for host, term in zip(plan.others, terms.unbind(), strict=True):
            there += link.receive(term, plan.rail[host], _PARTIAL)
            back += link.receive(results[host], plan.rail[host], _RESULT)
        for host in plan.others:
            there += link.send(packets[host], plan.rail[host], _PARTIAL)
        yield from LAG

        link.wait(there)
        dequantize(terms, total := sums[first:last], form, add=True)
        feedback.quantize(total, results[own], first)
        for host in plan.others:
            back += link.send(results[own], plan.rail[host], _RESULT)
        yield from LAG

        link.wait(back)

    def _reducescatter(self, task: Task, how: Reduction, form: Format) -> Iterator[Chunk]:
        """Each rank owns its shard. In each host, that rank's agent rounds and sends the shard."""
        assert task.counts is not None
        pairs = zip(task.sources, task.counts, strict=True)
        by_tensor = [source.view(-1).split_with_sizes(list(counts)) for source, counts in pairs]
        shards = [self._padded(own, form, written=False) for own in zip(*by_tensor, strict=True)]
        target = self._padded(task.targets, form, written=True)
        remote = [shards[r] for r in self._plan.served[self._plan.index] if r != self._rank]
        feedback = self._feedback(task, sum(shard.length for shard in remote), form)
        step = self._step(len(shards), form)
        for start in range(0, max(shard.length for shard in shards), step):
            place = sum(min(shard.length, start) for shard in remote)
            arguments = shards, target, start, step, how, feedback._replace(start=place)
            yield functools.partial(self._reducescatter_chunk, *arguments)

    def _reducescatter_chunk(
        self,
        shards: list[TensorList],
        target: TensorList,
        start: int,
        step: int,
        how: Reduction,
        feedback: _Feedback,
        scratch: Scratch,
    ) -> Steps:
        plan, link, form = self._plan, self._link, feedback.form
        lengths = [min(max(shard.length - start, 0), step) for shard in shards]
        in_order = [rank for ranks in plan.served for rank in ranks]
        source = TensorList([p for r in in_order for p in shards[r].pieces(start, lengths[r])])
        counts = [sum(lengths[rank] for rank in ranks) for ranks in plan.served]
        sums = scratch.take(torch.float32, counts[plan.index])
        self._local.scatter_reduced(source, 0, counts, sums, how)

        served = plan.served[plan.index]
        parts = dict(zip(served, sums.split_with_sizes([lengths[r] for r in served]), strict=True))
        total = parts.pop(self._rank)
        terms = scratch.take(torch.uint8, len(self._plan.others), form.nbytes(len(total)))
        transfers: list[Any] = []
        for host, term in zip(self._plan.others, terms.unbind(), strict=True):
            transfers += link.receive(term, plan.agent(host, self._rank), _PARTIAL)
        place = 0
        for rank, part in parts.items():
            feedback.quantize(
                part, packet := scratch.take(torch.uint8, form.nbytes(len(part))), place
            )
            transfers += link.send(packet, rank, _PARTIAL)
            place += len(part)
        yield from LAG

        link.wait(transfers)
        dequantize(terms, total, form, add=True)
        target.write(start, total)


def _dequantize_into(
    packet: Tensor, target: TensorList, start: int, count: int, form: Format
) -> None:
    if packet.is_cpu and not native.missing:  # This saves a pass over memory.
        where = native.DTYPES[target.dtype], target.spans, start, count
        return native.core.dequantize_into(form.bits, packet.data_ptr(), *where)
    dequantize(packet, values := packet.new_empty(count, dtype=torch.float32), form)
    target.write(start, values)


def _split(length: int, parts: int, form: Format) -> list[int]:
    """Split whole blocks as evenly as can be."""
    return [blocks * form.block for blocks in even_counts(length // form.block, parts)]


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
