"""Decides, from where a group's GPUs are, what carries its data."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from roundel._transport.cuda.channels import (
    Channel,
    MessageChannel,
    RelayChannel,
    SendRecv,
    SharedChannel,
)
from roundel._transport.cuda.route import Levels
from roundel._transport.hierarchy import Hierarchy

_SLOT_RATIO = 256  # A GPU's outbox against a CPU's slot, which has to stay in cache.
_LARGEST_OUTBOX = 256 * 2**20


def _grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return list(groups.values())


class Topology(NamedTuple):
    """Ranks on one GPU use CUDA IPC. The first rank on each GPU uses NCCL, if there are several."""

    gpus: list[list[int]]  # The ranks on each GPU.
    hosts: list[list[int]] | None  # The ranks on each host, if an allreduce is to go by hosts.
    flat: bool  # Whether any hierarchy has been turned off.

    @classmethod
    def of(
        cls, gpus: Sequence[Hashable], hosts: Sequence[Hashable], hierarchical: bool | None
    ) -> "Topology":
        """From each rank's GPU and host, and ROUNDEL_HIERARCHICAL_ALLREDUCE."""
        by_gpu, by_host = _grouped(gpus), _grouped(hosts)
        # Where GPUs are shared, they are the lower level already.
        hierarchical = hierarchical and 1 < len(by_host) < len(by_gpu) == len(gpus)
        return cls(by_gpu, by_host if hierarchical else None, hierarchical is False)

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
    def name(self) -> str:
        if self.needs_ipc:
            return "CUDA IPC under NCCL" if self.needs_nccl else "CUDA IPC"
        return "NCCL by hosts" if self.hosts else "NCCL" if self.needs_nccl else "one rank"

    def gpu_of(self, rank: int) -> int:
        return next(number for number, ranks in enumerate(self.gpus) if rank in ranks)

    def shared_shape(self, slot_bytes: int) -> tuple[int, int]:
        """How many outboxes a rank on a shared GPU has, and the bytes in any rank's outbox."""
        relayed = self.needs_ipc and self.needs_nccl
        least = 256 * self.size * (self.size if relayed else 1)  # An aligned shard for each rank.
        return 3 if relayed else 2, max(min(slot_bytes * _SLOT_RATIO, _LARGEST_OUTBOX), least)

    def channels(
        self,
        rank: int,
        shared_channel: SharedChannel | None,
        send_recv: SendRecv,
        device: torch.device,
        capacity: int,
    ) -> tuple[Channel, Levels | None]:
        """The channel of all ranks, and the hierarchy if there is one.

        `shared_channel` is that of this rank's GPU, if `needs_ipc`. `send_recv` numbers GPUs.
        """

        def by_messages(own: int, peers: Sequence[int]) -> MessageChannel:
            return MessageChannel(peers.index(own), peers, send_recv, device, capacity)

        gpu, everyone = self.gpu_of(rank), range(len(self.gpus))
        if shared_channel and not self.needs_nccl:
            return shared_channel, None
        if shared_channel:
            across = None if shared_channel.rank else by_messages(gpu, everyone)
            levels = Levels(Hierarchy(self.gpus, rank, 1), shared_channel, across)
            relay = RelayChannel(levels.plan, shared_channel, send_recv)
            return relay, None if self.flat else levels
        if not self.hosts:
            return by_messages(rank, everyone), None
        plan = Hierarchy(self.hosts, rank, self.size)
        within = by_messages(rank, self.hosts[plan.node])
        across = by_messages(rank, plan.rail) if plan.rail else None
        return by_messages(rank, everyone), Levels(plan, within, across)
