"""Predicts scaling efficiency: the time of a step alone, over its time with communication.

Gradients appear evenly during the backward pass and are reduced in buckets, one after another.
A step ends with its last bucket. docs/benchmarks.md compares this with measurements.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_GOODPUT = 1448 / 1514  # What TCP leaves of an Ethernet frame.
_GPU_HOP_SECONDS = 1e-6  # Between two GPUs of a host, or for one more message in a batch.
NVLINK_GBITS = 2400.0  # Out of each A100.


@dataclass(frozen=True)
class Cluster:
    parameters: float
    step_seconds: float
    hosts: int
    ranks_per_host: int
    link_gbits: float  # Out of each host.
    local_gbits: float = 80.0  # Out of each rank, to the others on its host.
    latency_seconds: float = 50e-6  # Of one message.
    backward_share: float = 2 / 3


class Cost(NamedTuple):
    """Of one allreduce, with payloads counted in bytes for each parameter."""

    crossing: float  # Leaves the busiest host.
    inside: float  # Leaves each rank for others on its host.
    wait: float  # Seconds that do not depend on the size.
    pipelined: bool = True  # Whether the two payloads travel at the same time.


Algorithm = Callable[[Cluster, float], Cost]
"""Its second argument is the bytes of a parameter on the network."""


def _ring_share(members: int) -> float:
    """How many payloads each member of an allreduce must send."""
    return 2 * (members - 1) / members


def _levels(hosts: int) -> int:
    return (hosts - 1).bit_length()


def _gloo_ring(cluster: Cluster, width: float) -> Cost:
    ranks = cluster.hosts * cluster.ranks_per_host
    sent = width * _ring_share(ranks)
    wait = 2 * (ranks - 1) * cluster.latency_seconds
    return Cost(sent * (cluster.hosts > 1), sent * (cluster.ranks_per_host > 1), wait)


def _cpu_hierarchy(cluster: Cluster, width: float) -> Cost:
    """Shared memory in each host, and between hosts an all-to-all of shards and an allgather."""
    wait = 2 * (cluster.hosts - 1) * cluster.latency_seconds
    return Cost(width * _ring_share(cluster.hosts), 4 * _ring_share(cluster.ranks_per_host), wait)


def _nccl_ring(cluster: Cluster, width: float) -> Cost:
    """It enters and leaves each host once, so most of its hops are inside one."""
    hops = 2 * (cluster.hosts * cluster.ranks_per_host - 1)
    far = 2 * (cluster.hosts - 1)
    wait = far * cluster.latency_seconds + (hops - far) * _GPU_HOP_SECONDS
    return _gloo_ring(cluster, width)._replace(wait=wait)


def _nccl_tree(cluster: Cluster, width: float) -> Cost:
    """A chain in each host, and two binary trees of hosts that carry half of the data each."""
    near = cluster.ranks_per_host - 1
    wait = 2 * (_levels(cluster.hosts) * cluster.latency_seconds + near * _GPU_HOP_SECONDS)
    return Cost(width * min(cluster.hosts - 1, 2), width * min(near, 2), wait)


def _gpu_hierarchy(cluster: Cluster, width: float) -> Cost:
    """In turn: a float32 reduce-scatter in each host, a swap of shards, and an allgather."""
    near, far = cluster.ranks_per_host - 1, cluster.hosts - 1
    inside = (4 + width) / 2 * _ring_share(cluster.ranks_per_host)
    wait = 2 * (min(far, 1) * cluster.latency_seconds + (near + far) * _GPU_HOP_SECONDS)
    return Cost(width * _ring_share(cluster.hosts), inside, wait, pipelined=False)


@dataclass(frozen=True)
class Strategy:
    name: str
    algorithms: tuple[Algorithm, ...]  # The quickest is taken, as NCCL does.
    wire_bytes: float  # For each parameter.
    bucket_bytes: int
    roundel: bool = True  # Its hosts agree on each bucket first. Otherwise it stands for DDP.


_NCCL, _MIB = (_nccl_ring, _nccl_tree), 2**20
STRATEGIES = (
    Strategy("flat ring, float32", (_gloo_ring,), 4, 25 * _MIB, roundel=False),
    Strategy("flat ring, float16", (_gloo_ring,), 2, 25 * _MIB, roundel=False),
    Strategy("hierarchical, float32", (_cpu_hierarchy,), 4, 4 * _MIB),
    Strategy("hierarchical, float16", (_cpu_hierarchy,), 2, 4 * _MIB),
    Strategy("hierarchical, int8", (_cpu_hierarchy,), 130 / 128, 4 * _MIB),  # With the scales.
    Strategy("hierarchical, int4", (_cpu_hierarchy,), 34 / 64, 4 * _MIB),
)
GPU_STRATEGIES = (  # Roundel's are named by ROUNDEL_GPU_ALGORITHM.
    Strategy("DDP over NCCL, float32", _NCCL, 4, 25 * _MIB, roundel=False),
    Strategy("auto or nccl, float32", _NCCL, 4, 64 * _MIB),
    Strategy("ordered, float32", (_gpu_hierarchy,), 4, 64 * _MIB),
    Strategy("auto, float16", (_gpu_hierarchy,), 2, 64 * _MIB),
    Strategy("nccl, float16", _NCCL, 2, 64 * _MIB),
)


@dataclass(frozen=True)
class Prediction:
    strategy: str
    bytes_per_host: float  # Leaving each host in a step.
    communication_seconds: float
    step_seconds: float
    efficiency: float


def predict(cluster: Cluster, strategy: Strategy) -> Prediction:
    buckets = math.ceil(cluster.parameters * 4 / strategy.bucket_bytes)
    agreement = strategy.roundel * _levels(cluster.hosts) * cluster.latency_seconds

    def seconds(cost: Cost) -> float:
        parts = cost.crossing / (cluster.link_gbits * _GOODPUT), cost.inside / cluster.local_gbits
        transfer = (max(parts) if cost.pipelined else sum(parts)) * cluster.parameters * 8e-9
        return transfer + buckets * (agreement + cost.wait)

    cost = min((each(cluster, strategy.wire_bytes) for each in strategy.algorithms), key=seconds)
    crossing, communication = cost.crossing * cluster.parameters, seconds(cost)

    backward = cluster.step_seconds * cluster.backward_share
    first_ready = cluster.step_seconds - backward + backward / buckets
    step = max(first_ready + communication, cluster.step_seconds + communication / buckets)
    return Prediction(strategy.name, crossing, communication, step, cluster.step_seconds / step)
