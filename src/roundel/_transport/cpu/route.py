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
from roundel._transport.cpu.pipeline import LAG, Pipeline, Scratch, Steps
from roundel._transport.cpu.shared import Local, only
from roundel._transport.precision import Stages, plan_stages
from roundel._transport.tensor_list import TensorList, even_counts

_PARTIAL, _RESULT = 1, 2  # Tags.
_MAX_RAILS = 4  # A rail is a rank that sends a shard for its host. More only add messages.
_MAX_CHUNK_BYTES = 32 * 2**20


class Route:
    def __init__(
        self, rank: int, hosts: list[list[int]], local: Local, link: Link, message_bytes: int
    ) -> None:
        self._rank = rank
        self._hosts = hosts
        self._local = local
        self._link = link
        self._message_bytes = message_bytes
        self._pipeline = Pipeline()
        self._sizes = [len(host) for host in hosts]
        self._place = {r: (h, i) for h, host in enumerate(hosts) for i, r in enumerate(host)}
        self._host, self._index = self._place[rank]
        self._neighbours = self._sizes[self._host]
        # Each host starts with the next one, so that they do not all send to the same at once.
        self._others = [(self._host + step) % len(hosts) for step in range(1, len(hosts))]

    def _agent(self, host: int, rank: int) -> int:
        """The rank of `host` that sends to and receives from `rank` on its behalf."""
        return self._hosts[host][self._place[rank][1] % self._sizes[host]]

    def allreduce(self, source: TensorList, target: TensorList, how: Reduction) -> None:
        stages = plan_stages(how, source.dtype, target.dtype, self._sizes, self._host)
        width = stages.wire.itemsize
        per_rail = len(self._hosts) * max(self._message_bytes // width, 1)
        rails = min(_MAX_RAILS, *self._sizes)
        chunk = min(rails * per_rail, _MAX_CHUNK_BYTES // width)

        def steps(start: int, scratch: Scratch) -> Steps:
            count = min(chunk, source.length - start)
            used = min(rails, -(-count // per_rail))
            counts = even_counts(count, used) + [0] * (self._neighbours - used)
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
        link, own = self._link, self._host
        partial = scratch.take(stages.wire, counts[self._index])
        self._local.scatter_reduced(source, start, counts, partial, stages.within)
        if not len(partial):  # Not a rail: only keep in step with those that are.
            yield from LAG * 2
            self._local.gather_into(None, counts, target, start)
            return

        # The same rail of every host: an all-to-all of shards, a sum, and an allgather.
        shards = even_counts(len(partial), len(self._hosts))
        result = scratch.take(stages.result, len(partial))
        partials, results = partial.split_with_sizes(shards), result.split_with_sizes(shards)
        terms = list(scratch.take(stages.wire, len(shards), shards[own]).unbind())
        terms[own] = partials[own]
        arriving: list[Any] = []
        later: list[Any] = []
        for host in self._others:
            peer = self._hosts[host][self._index]
            arriving += link.receive(terms[host], peer, _PARTIAL)
            later += link.receive(results[host], peer, _RESULT)
            later += link.send(partials[host], peer, _PARTIAL)
        yield from LAG

        link.wait(arriving)
        reduce_into(results[own], terms, stages.across, stages.weights)
        for host in self._others:
            later += link.send(results[own], self._hosts[host][self._index], _RESULT)
        yield from LAG

        link.wait(later)
        if stages.widen:
            narrow, result = result, scratch.take(target.dtype, len(result))
            reduce_into(result, [narrow], stages.widen)
        self._local.gather_into(result, counts, target, start)

    def reducescatter(
        self, source: Tensor, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        stages = plan_stages(how, source.dtype, target.dtype, self._sizes, self._host)
        shards = source.view(-1).split_with_sizes(list(counts))
        served = {rank: list[int]() for rank in self._hosts[self._host]}
        for rank in range(len(counts)):
            served[self._agent(self._host, rank)].append(rank)
        step = self._step(stages.wire, len(counts))

        def chunk(at: int, scratch: Scratch) -> Steps:
            pieces = [[shards[rank][at : at + step] for rank in ranks] for ranks in served.values()]
            lengths = [[len(piece) for piece in row] for row in pieces]
            partial = scratch.take(stages.wire, sum(lengths[self._index]))
            tensors = TensorList([piece for row in pieces for piece in row])
            self._local.scatter_reduced(tensors, 0, list(map(sum, lengths)), partial, stages.within)
            place = target.view(-1)[at : at + step]
            terms = list(scratch.take(stages.wire, len(self._hosts), len(place)).unbind())
            transfers = []
            for host in self._others:
                transfers += self._link.receive(
                    terms[host], self._agent(host, self._rank), _PARTIAL
                )
            parts = partial.split_with_sizes(lengths[self._index])
            for rank, part in zip(served[self._rank], parts, strict=True):
                if rank == self._rank:
                    terms[self._host] = part
                else:
                    transfers += self._link.send(part, rank, _PARTIAL)
            yield from LAG
            self._link.wait(transfers)
            reduce_into(place, terms, stages.whole, stages.weights)

        self._pipeline.run(chunk, range(0, max(counts), step))

    def allgather(self, source: Tensor, counts: Sequence[int], target: Tensor) -> None:
        shards = target.view(-1).split_with_sizes(list(counts))
        shards[self._rank].copy_(source.view(-1))
        starts, tensors = [0, *accumulate(counts)], TensorList([target])
        agents = [self._agent(self._host, rank) for rank in range(len(counts))]
        step = self._step(target.dtype, len(counts))

        def chunk(at: int, scratch: Scratch) -> Steps:
            pieces = [cut[at : at + step] for cut in shards]
            transfers = []
            for rank, piece in enumerate(pieces):
                if agents[rank] == self._rank != rank:
                    transfers += self._link.receive(piece, rank, _RESULT)
            for host in self._others:
                agent = self._agent(host, self._rank)
                transfers += self._link.send(pieces[self._rank], agent, _RESULT)
            yield from LAG
            self._link.wait(transfers)
            for rank, piece in enumerate(pieces):
                if len(piece):
                    shares = only(self._place[agents[rank]][1], len(piece), self._neighbours)
                    self._local.gather_into(None, shares, tensors, starts[rank] + at)

        self._pipeline.run(chunk, range(0, max(counts), step))

    def _step(self, dtype: torch.dtype, ranks: int) -> int:
        """Elements in a message, when a chunk has one for each rank."""
        return max(min(self._message_bytes, _MAX_CHUNK_BYTES // ranks) // dtype.itemsize, 1)

    def broadcast(self, tensors: TensorList, root: int) -> None:
        # One rank of each host relays: along a line if the chunks can fill one, else down a tree.
        first, count = self._place[root][0], len(self._hosts)
        relays = [self._agent((first + step) % count, root) for step in range(count)]
        step = 4 * self._message_bytes
        fan = 1 if tensors.length >= step * count else 2
        position = (self._host - first) % count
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
            shares = only(self._place[relay][1], length, self._neighbours)
            self._local.gather_into(None if self._rank == root else data, shares, tensors, start)
            yield from LAG
            self._link.wait(transfers)

        self._pipeline.run(chunk, range(0, tensors.length, step))
