"""Pipelined collectives on two levels: a `Local` inside each host, and a `Link` between hosts.

A flat route is the same thing with every rank as a host of its own.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from roundel._kernels.reduce import reduce_into
from roundel._kernels.reduction import Reduction
from roundel._transport.cpu.links import Link
from roundel._transport.cpu.pipeline import CPU, LAG, Pipeline, Scratch, Steps
from roundel._transport.cpu.quantized import QuantizedRoute
from roundel._transport.cpu.shared import Local, only
from roundel._transport.hierarchy import Hierarchy, Stages
from roundel._transport.tensor_list import TensorList, even_counts

_PARTIAL, _RESULT = 1, 2  # Tags.
_MAX_RAILS = 4  # More only add messages.
_MAX_CHUNK_BYTES = 32 * 2**20


class Route:
    def __init__(
        self, rank: int, hosts: list[list[int]], local: Local, link: Link, message_bytes: int
    ) -> None:
        self._rank = rank
        self._plan = Hierarchy(hosts, rank, _MAX_RAILS)
        self._local = local
        self._link = link
        self._message_bytes = message_bytes
        self._pipeline = Pipeline()

    def quantized(self) -> QuantizedRoute:
        """The route for 8 and 4 bits among the same hosts."""
        lengths = self._message_bytes, _MAX_CHUNK_BYTES // 4
        return QuantizedRoute(self._plan, self._local, self._link, CPU, *lengths)

    def allreduce(self, source: TensorList, target: TensorList, how: Reduction) -> None:
        plan = self._plan
        stages = plan.stages(how, source.dtype, target.dtype)
        width = stages.wire.itemsize
        per_rail = len(plan.nodes) * max(self._message_bytes // width, 1)
        chunk = min(plan.rails * per_rail, _MAX_CHUNK_BYTES // width)

        def steps(start: int, scratch: Scratch) -> Steps:
            count = min(chunk, source.length - start)
            used = min(plan.rails, -(-count // per_rail))
            counts = even_counts(count, used) + [0] * (plan.sizes[plan.node] - used)
            return self._allreduce_chunk(source, target, start, counts, stages, scratch)

        self._pipeline.run(steps, range(0, source.length, chunk))

    def _allreduce_chunk(
        self,
        source: TensorList,
        target: TensorList,
        start: int,
        counts: list[int],
        stages: Stages,
        scratch: Scratch,
    ) -> Steps:
        link, own, rail = self._link, self._plan.node, self._plan.rail
        partial = scratch.take(stages.wire, counts[self._plan.index])
        self._local.scatter_reduced(source, start, counts, partial, stages.within)
        if not len(partial):  # Only keep in step with the ranks that have a shard.
            yield from LAG * 2
            self._local.gather_into(None, counts, target, start)
            return

        # Along the rail: an all-to-all of shards, a sum, and an allgather.
        shards = even_counts(len(partial), len(rail))
        result = scratch.take(stages.result, len(partial))
        partials, results = partial.split_with_sizes(shards), result.split_with_sizes(shards)
        terms = list(scratch.take(stages.wire, len(shards), shards[own]).unbind())
        terms[own] = partials[own]
        arriving: list[Any] = []
        later: list[Any] = []
        for host in self._plan.others:
            arriving += link.receive(terms[host], rail[host], _PARTIAL)
            later += link.receive(results[host], rail[host], _RESULT)
            later += link.send(partials[host], rail[host], _PARTIAL)
        yield from LAG

        link.wait(arriving)
        reduce_into(results[own], terms, stages.across, stages.weights)
        for host in self._plan.others:
            later += link.send(results[own], rail[host], _RESULT)
        yield from LAG

        link.wait(later)
        if stages.widen:
            narrow, result = result, scratch.take(target.dtype, len(result))
            reduce_into(result, [narrow], stages.widen)
        self._local.gather_into(result, counts, target, start)

    def reducescatter(
        self, source: Tensor, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        plan = self._plan
        stages = plan.stages(how, source.dtype, target.dtype)
        shards = source.view(-1).split_with_sizes(list(counts))
        step = self._step(stages.wire, len(counts))

        def chunk(at: int, scratch: Scratch) -> Steps:
            pieces = [[shards[rank][at : at + step] for rank in ranks] for ranks in plan.served]
            lengths = [[len(piece) for piece in row] for row in pieces]
            partial = scratch.take(stages.wire, sum(lengths[plan.index]))
            tensors = TensorList([piece for row in pieces for piece in row])
            self._local.scatter_reduced(tensors, 0, list(map(sum, lengths)), partial, stages.within)
            place = target.view(-1)[at : at + step]
            terms = list(scratch.take(stages.wire, len(plan.nodes), len(place)).unbind())
            transfers = []
            for host in self._plan.others:
                transfers += self._link.receive(terms[host], plan.agent(host, self._rank), _PARTIAL)
            parts = partial.split_with_sizes(lengths[plan.index])
            for rank, part in zip(plan.served[plan.index], parts, strict=True):
                if rank == self._rank:
                    terms[plan.node] = part
                else:
                    transfers += self._link.send(part, rank, _PARTIAL)
            yield from LAG
            self._link.wait(transfers)
            reduce_into(place, terms, stages.whole, stages.weights)

        self._pipeline.run(chunk, range(0, max(counts), step))

    def allgather(self, source: Tensor, counts: Sequence[int], target: Tensor) -> None:
        plan = self._plan
        shards = target.view(-1).split_with_sizes(list(counts))
        shards[self._rank].copy_(source.view(-1))
        starts, tensors = [0, *accumulate(counts)], TensorList([target])
        agents = [plan.agent(plan.node, rank) for rank in range(len(counts))]
        step = self._step(target.dtype, len(counts))

        def chunk(at: int, scratch: Scratch) -> Steps:
            pieces = [shard[at : at + step] for shard in shards]
            transfers = []
            for rank, piece in enumerate(pieces):
                if agents[rank] == self._rank != rank:
                    transfers += self._link.receive(piece, rank, _RESULT)
            for host in self._plan.others:
                agent = plan.agent(host, self._rank)
                transfers += self._link.send(pieces[self._rank], agent, _RESULT)
            yield from LAG
            self._link.wait(transfers)
            for rank, piece in enumerate(pieces):
                if len(piece):
                    shares = only(plan.places[agents[rank]][1], len(piece), plan.sizes[plan.node])
                    self._local.gather_into(None, shares, tensors, starts[rank] + at)

        self._pipeline.run(chunk, range(0, max(counts), step))

    def _step(self, dtype: torch.dtype, ranks: int) -> int:
        """Elements in a message, when a chunk has one for each rank."""
        return max(min(self._message_bytes, _MAX_CHUNK_BYTES // ranks) // dtype.itemsize, 1)

    def broadcast(self, tensors: TensorList, root: int) -> None:
        # One rank of each host relays: along a line if the chunks can fill one, else down a tree.
        plan = self._plan
        first, count = plan.places[root][0], len(plan.nodes)
        relays = [plan.agent((first + step) % count, root) for step in range(count)]
        step = 4 * self._message_bytes
        fan = 1 if tensors.length >= step * count else 2
        position = (plan.node - first) % count
        relay = relays[position]
        children = relays[position * fan + 1 : position * fan + 1 + fan]

        def chunk(start: int, scratch: Scratch) -> Steps:
            length = min(step, tensors.length - start)
            data = scratch.take(torch.uint8, length if relay == self._rank else 0)
            transfers = []
            if position:
                transfers = self._link.receive(data, relays[(position - 1) // fan], _RESULT)
            else:
                for piece, place in tensors.beside(start, data):
                    place.copy_(piece)
            yield from LAG
            self._link.wait(transfers)
            transfers = [t for child in children for t in self._link.send(data, child, _RESULT)]
            shares = only(plan.places[relay][1], length, plan.sizes[plan.node])
            self._local.gather_into(None if self._rank == root else data, shares, tensors, start)
            yield from LAG
            self._link.wait(transfers)

        self._pipeline.run(chunk, range(0, tensors.length, step))
