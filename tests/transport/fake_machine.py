"""Threads that play ranks on GPUs: barriers stand in for CUDA IPC, and queues for NCCL."""

import ctypes
import functools
import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from roundel._kernels.packing import Packer
from roundel._transport.cuda.channels import SharedChannel
from roundel._transport.cuda.nccl import Communicator
from roundel._transport.cuda.topology import Links, Topology

PATIENCE = 60
# As nccl.h numbers them.
TYPES = [torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64]
TYPES += [torch.float16, torch.float32, torch.float64, torch.bfloat16]
OPS = [torch.add, torch.mul, torch.fmax, torch.fmin]


def _memory(address, count, code):
    dtype = TYPES[code]
    if not count:
        return torch.empty(0, dtype=dtype)
    data = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(data, dtype=dtype)


def _reduced(terms, op):
    """In the terms' own dtype, and from the last rank down: NCCL promises no order."""
    dtype = terms[0].dtype
    wide = terms if dtype.is_floating_point else [term.long() for term in terms]
    return functools.reduce(OPS[op], wide[::-1]).to(dtype)


class FakeNccl(Communicator):
    """Carries out NCCL's calls on host memory. `gpus` has the GPU of each of its ranks."""

    def __init__(self, machine, gpus, gpu):
        self.rank, self.size = gpus.index(gpu), len(gpus)
        self._machine, self._gpus = machine, gpus

    def _wire(self, a, b):
        return self._machine.wires[self._gpus[a], self._gpus[b]]

    def _launch(self, calls):
        for name, *arguments in calls:
            getattr(self, name)(*arguments)

    def _everyones(self, own, *call):
        for peer in range(self.size):
            self._wire(self.rank, peer).put((call, own.clone()))
        arrivals = [self._wire(peer, self.rank).get(timeout=PATIENCE) for peer in range(self.size)]
        assert all(theirs == call for theirs, _ in arrivals), "the ranks' calls differ"
        return [data for _, data in arrivals]

    def ncclSend(self, at, count, code, peer):
        assert count and peer != self.rank
        self._machine.sent[self._gpus[self.rank], self._gpus[peer]] += count
        self._wire(self.rank, peer).put(("send", _memory(at, count, code).clone()))

    def ncclRecv(self, at, count, code, peer):
        kind, data = self._wire(peer, self.rank).get(timeout=PATIENCE)
        assert (kind, len(data)) == ("send", count)
        _memory(at, count, code).copy_(data)

    def ncclAllReduce(self, source, target, count, code, op):
        terms = self._everyones(_memory(source, count, code), "allreduce", count, code, op)
        _memory(target, count, code).copy_(_reduced(terms, op))

    def ncclReduce(self, source, target, count, code, op, root):
        terms = self._everyones(_memory(source, count, code), "reduce", count, code, op, root)
        if root == self.rank:
            _memory(target, count, code).copy_(_reduced(terms, op))

    def ncclReduceScatter(self, source, target, count, code, op):
        terms = self._everyones(_memory(source, count * self.size, code), "scatter", count, op)
        _memory(target, count, code).copy_(_reduced(terms, op).split(count)[self.rank])

    def ncclAllGather(self, source, target, count, code):
        parts = self._everyones(_memory(source, count, code), "allgather", count)
        _memory(target, count * self.size, code).copy_(torch.cat(parts))

    def ncclBroadcast(self, source, target, count, code, root):
        parts = self._everyones(_memory(source, count, code), "broadcast", count, root)
        _memory(target, count, code).copy_(parts[root])


class Machine:
    """`gpus` and `hosts` have a letter for each rank."""

    def __init__(self, gpus, hosts=None, hierarchical=None, algorithm="auto", slot_bytes=4):
        self.topology = topology = Topology.of(gpus, hosts or "h" * len(gpus), hierarchical)
        self.size, self.algorithm = len(gpus), algorithm
        self.in_order = algorithm == "ordered" or topology.needs_ipc
        self.sent = defaultdict(int)  # Bytes that went by ncclSend, by the two GPUs.
        count = len(topology.gpus)
        self.wires = {(a, b): queue.SimpleQueue() for a in range(count) for b in range(count)}
        self._shape = topology.shared_shape(slot_bytes)
        self._slots = [torch.full(self._shape, 255, dtype=torch.uint8) for _ in gpus]
        self._barriers = [threading.Barrier(len(r), timeout=PATIENCE) for r in topology.gpus]
        self._routes = list(map(self._route, range(self.size)))

    def _route(self, rank):
        topology, shared, everyone, of_host = self.topology, None, None, None
        gpu = topology.gpu_of(rank)
        sharers = topology.gpus[gpu]
        if topology.needs_ipc:
            slots = [self._slots[peer] for peer in sharers]
            shared = SharedChannel(sharers.index(rank), slots, self._barriers[gpu].wait)
        if topology.needs_nccl and rank == sharers[0]:
            everyone = FakeNccl(self, range(len(topology.gpus)), gpu)
        if topology.needs_host_nccl(rank, self.algorithm):
            of_host = FakeNccl(self, topology.host_of(rank), rank)
        links = Links(shared, everyone, of_host, torch.device("cpu"), self._shape[1])
        return topology.route(rank, links, self.algorithm, Packer(), None)

    def run(self, work):
        """The result of `work(rank, route)` on each rank."""
        errors = []

        def attempt(rank):
            try:
                return work(rank, self._routes[rank])
            except Exception as error:
                errors.append(error)
                for barrier in self._barriers:
                    barrier.abort()
                for wire in self.wires.values():
                    wire.put(None)

        with ThreadPoolExecutor(self.size) as pool:
            results = list(pool.map(attempt, range(self.size)))
        if errors:
            raise errors[0]
        assert all(wire.empty() for wire in self.wires.values())
        return results
