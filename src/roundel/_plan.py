"""Predicts scaling efficiency: the time of a step alone, over its time with communication.

Gradients appear evenly during the backward pass and are reduced in buckets, one after another.
A step ends with its last bucket. docs/scaling.md compares this with measurements.
"""

import math
from dataclasses import dataclass

_GOODPUT = 1448 / 1514  # What TCP leaves of an Ethernet frame.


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


@dataclass(frozen=True)
class Strategy:
    name: str
    hierarchical: bool
    wire_bytes: int  # For each parameter.
    bucket_bytes: int


STRATEGIES = (
    Strategy("flat ring, float32", False, 4, 25 * 2**20),
    Strategy("flat ring, float16", False, 2, 25 * 2**20),
    Strategy("hierarchical, float32", True, 4, 4 * 2**20),
    Strategy("hierarchical, float16", True, 2, 4 * 2**20),
)


@dataclass(frozen=True)
class Prediction:
    strategy: str
    bytes_per_host: float  # Leaving each host in a step.
    communication_seconds: float
    step_seconds: float
    efficiency: float


def _ring_share(members: int) -> float:
    """How many payloads each member of an allreduce must send."""
    return 2 * (members - 1) / members


def predict(cluster: Cluster, strategy: Strategy) -> Prediction:
    whole, wire = cluster.parameters * 4, cluster.parameters * strategy.wire_bytes
    ranks = cluster.hosts * cluster.ranks_per_host
    members = cluster.hosts if strategy.hierarchical else ranks
    crossing = wire * _ring_share(members) if cluster.hosts > 1 else 0.0
    inside = whole * _ring_share(cluster.ranks_per_host)
    if not strategy.hierarchical and cluster.ranks_per_host > 1:
        inside = wire * _ring_share(ranks)
    # The two levels are pipelined, so the slower one sets the pace.
    transfer = max(crossing / (cluster.link_gbits * _GOODPUT), inside / cluster.local_gbits) * 8e-9
    buckets = math.ceil(whole / strategy.bucket_bytes)
    communication = transfer + buckets * 2 * (members - 1) * cluster.latency_seconds

    backward = cluster.step_seconds * cluster.backward_share
    first_ready = cluster.step_seconds - backward + backward / buckets
    step = max(first_ready + communication, cluster.step_seconds + communication / buckets)
    return Prediction(strategy.name, crossing, communication, step, cluster.step_seconds / step)
