"""Decides, from where a group's GPUs are, what carries its data."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from roundel._transport.cuda.channels import Board, Courier, Fabric, Relay, Wired
from roundel._transport.cuda.route import Tiers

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
        tiered = hierarchical and 1 < len(by_host) < len(by_gpu) == len(gpus)
        return cls(by_gpu, by_host if tiered else None, hierarchical is False)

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

    def board_shape(self, slot_bytes: int) -> tuple[int, int]:
        """How many outboxes a rank on a shared GPU has, and the bytes in any rank's outbox."""
        relayed = self.needs_ipc and self.needs_nccl
        least = 256 * self.size * (self.size if relayed else 1)  # An aligned cut for each rank.
        return 3 if relayed else 2, max(min(slot_bytes * _SLOT_RATIO, _LARGEST_OUTBOX), least)

    def weave(
        self, rank: int, board: Board | None, courier: Courier, device: torch.device, capacity: int
    ) -> tuple[Fabric, Tiers | None]:
        """The fabric of all ranks, and the hierarchy if there is one.

        `board` is that of this rank's GPU, if `needs_ipc`. The courier numbers GPUs.
        """

        def wired(own: int, peers: Sequence[int]) -> Wired:
            return Wired(peers.index(own), peers, courier, device, capacity)

        gpu, everyone = self.gpu_of(rank), range(len(self.gpus))
        if board and not self.needs_nccl:
            return board, None
        if board:
            across = None if board.rank else wired(gpu, everyone)
            tiers = Tiers(board, across, 1, list(map(len, self.gpus)), gpu)
            return Relay(rank, self.gpus, board, courier), None if self.flat else tiers
        if not self.hosts:
            return wired(rank, everyone), None
        number, own = next((n, host) for n, host in enumerate(self.hosts) if rank in host)
        sizes, lane = list(map(len, self.hosts)), own.index(rank)
        across = wired(rank, [host[lane] for host in self.hosts]) if lane < min(sizes) else None
        return wired(rank, everyone), Tiers(wired(rank, own), across, min(sizes), sizes, number)
