"""Decides, from where a group's GPUs are, what carries its data."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._kernels.packing import Packer
from roundel._transport.cuda.channels import Channel, MessageChannel, RelayChannel, SharedChannel
from roundel._transport.cuda.nccl import Communicator
from roundel._transport.cuda.nccl_route import CollectiveChannel, NcclRoute
from roundel._transport.cuda.route import DeviceRoute, Levels
from roundel._transport.hierarchy import Hierarchy

_SLOT_RATIO = 256  # A GPU's outbox against a CPU's slot, which has to stay in cache.
_LARGEST_OUTBOX = 256 * 2**20


def _grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return list(groups.values())


class Links(NamedTuple):
    """What one rank has been connected by."""

    shared: SharedChannel | None  # The ranks on its GPU, if `needs_ipc`.
    nccl: Communicator | None  # The first ranks of all GPUs, if it is one and `needs_nccl`.
    host_nccl: Communicator | None  # The ranks of its host, if `needs_host_nccl`.
    device: torch.device
    capacity: int


class Topology(NamedTuple):
    """Ranks on one GPU use CUDA IPC. The first rank on each GPU uses NCCL, if there are several."""

    gpus: list[list[int]]  # The ranks on each GPU.
    hosts: list[list[int]]  # The ranks on each host.
    flat: bool  # Whether any hierarchy has been turned off.

    @classmethod
    def of(
        cls, gpus: Sequence[Hashable], hosts: Sequence[Hashable], hierarchical: bool | None
    ) -> "Topology":
        """From each rank's GPU and host, and ROUNDEL_HIERARCHICAL_ALLREDUCE."""
        return cls(_grouped(gpus), _grouped(hosts), hierarchical is False)

    @property
    def size(self) -> int:
        return sum(map(len, self.gpus))

    @property
    def needs_ipc(self) -> bool:
        return len(self.gpus) < self.size

    @property
    def needs_nccl(self) -> bool:
        return len(self.gpus) > 1

    @property
    def has_two_levels(self) -> bool:
        """Whether NCCL joins hosts of several GPUs. Shared GPUs are the lower level already."""
        return 1 < len(self.hosts) < len(self.gpus) and not self.needs_ipc

    @property
    def name(self) -> str:
        if self.needs_ipc:
            return "CUDA IPC under NCCL" if self.needs_nccl else "CUDA IPC"
        if self.has_two_levels and not self.flat:
            return "NCCL by hosts"
        return "NCCL" if self.needs_nccl else "one rank"

    def gpu_of(self, rank: int) -> int:
        return next(number for number, ranks in enumerate(self.gpus) if rank in ranks)

    def host_of(self, rank: int) -> list[int]:
        return next(host for host in self.hosts if rank in host)

    def needs_host_nccl(self, rank: int, algorithm: str) -> bool:
        """Whether the ranks of this one's host need a communicator of their own."""
        return self.has_two_levels and len(self.host_of(rank)) > 1 and algorithm != "ordered"

    def shared_shape(self, slot_bytes: int) -> tuple[int, int]:
        """How many outboxes a rank on a shared GPU has, and the bytes in any rank's outbox."""
        relayed = self.needs_ipc and self.needs_nccl
        least = 256 * self.size * (self.size if relayed else 1)  # An aligned shard for each rank.
        return 3 if relayed else 2, max(min(slot_bytes * _SLOT_RATIO, _LARGEST_OUTBOX), least)

    def route(
        self, rank: int, links: Links, algorithm: str, packer: Packer, nonfinite: Tensor | None
    ) -> DeviceRoute:
        """Ranks that share a GPU always use the algorithm `ordered`."""
        shared, communicator, host_communicator, device, capacity = links
        send_recv: Any = communicator and communicator.send_recv  # It numbers GPUs, not ranks.
        gpu, everyone = self.gpu_of(rank), range(len(self.gpus))

        def among(peers: Sequence[int], own: Communicator | None = None) -> Channel:
            basics = peers.index(gpu), peers, send_recv, device, capacity
            if not own or algorithm == "ordered":
                return MessageChannel(*basics)
            host = communicator if len(self.hosts) == 1 else host_communicator
            return CollectiveChannel(*basics, own, host, list(map(peers.index, self.host_of(rank))))

        if not self.needs_nccl:
            return DeviceRoute(shared or among(everyone), None, packer, False, nonfinite)
        if shared:
            plan = Hierarchy(self.gpus, rank, 1)
            levels = Levels(plan, shared, among(everyone) if communicator else None, None)
            relay = RelayChannel(plan, shared, send_recv)
            return DeviceRoute(relay, None if self.flat else levels, packer, True, nonfinite)
        assert communicator
        by_hosts = None
        if self.has_two_levels and not self.flat:
            plan = Hierarchy(self.hosts, rank, self.size)
            within = among(self.host_of(rank), host_communicator)
            by_hosts = Levels(plan, within, among(plan.rail) if plan.rail else None, send_recv)
        basics = among(everyone, communicator), by_hosts, packer, True, nonfinite
        return NcclRoute(*basics, communicator=communicator, algorithm=algorithm)
