"""Threads that play ranks on GPUs: barriers stand in for CUDA IPC, and queues for NCCL."""

import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from roundel._kernels.packing import Packer
from roundel._transport.cuda.channels import SharedChannel
from roundel._transport.cuda.route import DeviceRoute
from roundel._transport.cuda.topology import Topology

PATIENCE = 60


class Machine:
    """`gpus` and `hosts` have a letter for each rank."""

    def __init__(self, gpus, hosts=None, hierarchical=None, slot_bytes=4):
        self.topology = topology = Topology.of(gpus, hosts or "h" * len(gpus), hierarchical)
        self.size = len(gpus)
        self.sent = defaultdict(int)  # Bytes, by the two GPUs.
        count = len(topology.gpus)
        self._wires = {(a, b): queue.SimpleQueue() for a in range(count) for b in range(count)}
        self._shape = topology.shared_shape(slot_bytes)
        self._slots = [torch.full(self._shape, 255, dtype=torch.uint8) for _ in gpus]
        self._barriers = [threading.Barrier(len(r), timeout=PATIENCE) for r in topology.gpus]
        self._routes = list(map(self._route, range(self.size)))

    def _route(self, rank):
        topology, shared_channel = self.topology, None
        gpu = topology.gpu_of(rank)
        mates = topology.gpus[gpu]

        def send_recv(sends, receives):
            assert rank == mates[0], "NCCL takes one rank for each GPU"
            for data, peer in sends:
                assert len(data) and peer != gpu
                self.sent[gpu, peer] += len(data)
                self._wires[gpu, peer].put(data.clone())
            for place, peer in receives:
                data = self._wires[peer, gpu].get(timeout=PATIENCE)
                assert data.shape == place.shape
                place.copy_(data)

        if topology.needs_ipc:
            slots = [self._slots[mate] for mate in mates]
            shared_channel = SharedChannel(mates.index(rank), slots, self._barriers[gpu].wait)
        channel, levels = topology.channels(
            rank, shared_channel, send_recv, torch.device("cpu"), self._shape[1]
        )
        return DeviceRoute(channel, levels, Packer(), topology.needs_nccl)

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
                for wire in self._wires.values():
                    wire.put(None)

        with ThreadPoolExecutor(self.size) as pool:
            results = list(pool.map(attempt, range(self.size)))
        if errors:
            raise errors[0]
        assert all(wire.empty() for wire in self._wires.values())
        return results
