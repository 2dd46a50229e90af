"""Counts the bytes that leave a host in the reductions that Roundel routes itself.

The real routes run for the ranks of one host, on tensors without memory, and NCCL's calls are
counted in place of being made. The peer is a ring that crosses each host's boundary once.
"""

from collections.abc import Sequence
from typing import Any

import torch

from roundel._bench.report import Comparison
from roundel._kernels.packing import Packer
from roundel._kernels.reduction import Reduction
from roundel._settings import Settings
from roundel._transport.cuda.nccl import Communicator
from roundel._transport.cuda.topology import Links, Topology

_PER_HOST, _ELEMENTS = 8, 25 * 2**19  # A bucket of 25 MB in a half type.
CASES = {
    "bfloat16 allreduce": (torch.bfloat16, Reduction()),
    "compressed float32 allreduce": (torch.float32, Reduction(wire=torch.float16)),
    "bfloat16 reduce-scatter": (torch.bfloat16, Reduction()),
}


class _NoPacker(Packer):
    def pack(self, *arguments: Any, **options: Any) -> None:
        pass

    unpack = pack


class _Counter(Communicator):
    """A communicator of the first host's rank `rank`."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.leaving = rank, size, 0

    def _launch(self, calls: Sequence[tuple[Any, ...]]) -> None:
        for name, *arguments in calls:
            if name == "ncclSend" and arguments[3] >= _PER_HOST:
                self.leaving += arguments[1]
            elif name not in ("ncclSend", "ncclRecv") and self.size > _PER_HOST:
                raise ValueError(f"{name} between hosts is routed by NCCL, and cannot be counted.")


def bytes_leaving(gpus: int, case: str, elements: int = _ELEMENTS) -> int:
    topology = Topology.of(range(gpus), [gpu // _PER_HOST for gpu in range(gpus)], None)
    _, capacity = topology.shared_shape(Settings().slot_bytes)
    (dtype, how), total = CASES[case], 0
    data = torch.empty(elements, dtype=dtype, device="meta")
    for rank in range(_PER_HOST):
        everyone = _Counter(rank, gpus)
        links = Links(None, everyone, _Counter(rank, _PER_HOST), data.device, capacity)
        route = topology.route(rank, links, "auto", _NoPacker(), None)
        if case.endswith("allreduce"):
            route.allreduce([data], [data], how)
        else:
            route.reducescatter([data], [[elements // gpus] * gpus], [data[::gpus]], how)
        total += everyone.leaving
    return total


def measure() -> list[Comparison]:
    results = []
    for case in CASES:
        for gpus in (16, 128, 1024):
            passes = 2 if case.endswith("allreduce") else 1
            ring = passes * (gpus - 1) / gpus * 2 * _ELEMENTS
            what = f"leaves a host in a {case}, {gpus:,} GPUs"
            results.append(Comparison(what, bytes_leaving(gpus, case), "a ring", ring, "bytes"))
    return results
