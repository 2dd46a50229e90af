"""The plan of a collective on two levels, for CPUs and GPUs alike.

A node is a set of ranks with a fast link among them: a host, or a GPU that ranks share. An
allreduce is a reduce-scatter in each node, an allreduce of each shard between the nodes, and an
allgather in each node. A rail is the ranks that hold the same shard, one in each node.

Half types may travel, but sums are formed in float32. What travels in a half type is always a
mean, which can neither overflow nor vanish, and it is weighted again on arrival.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from roundel._kernels.reduction import HALF_TYPES, Reduction


class Stages(NamedTuple):
    within: Reduction  # Gives a node's partial result, ...
    wire: torch.dtype  # ... which travels in this type.
    weights: Sequence[float]  # One for each node's partial result, or none.
    whole: Reduction  # From the partial results straight to the target.
    across: Reduction  # From the partial results to a result that travels again, ...
    result: torch.dtype  # ... in this type, ...
    widen: Reduction | None  # ... and then, if that is not the target's, to the target.


def needs_one_stage(how: Reduction, dtype: torch.dtype) -> bool:
    """Whether a node's partial sum could wrap where the final result would not."""
    exact = not dtype.is_floating_point and not dtype.is_complex
    return exact and how.op == "sum" and (how.divisor != 1 or how.postscale != 1)


def narrows(how: Reduction, target: torch.dtype) -> bool:
    """Whether the reduction's compression makes the data any narrower."""
    return bool(how.wire) and how.op == "sum" and target.is_floating_point and target.itemsize > 2


class Hierarchy:
    """One rank's view of `nodes`, each a list of ranks."""

    def __init__(self, nodes: Sequence[Sequence[int]], rank: int, max_rails: int) -> None:
        self.nodes = nodes
        self.sizes = [len(node) for node in nodes]
        self.places = {r: (n, i) for n, node in enumerate(nodes) for i, r in enumerate(node)}
        self.node, self.index = self.places[rank]
        self.rails = min(max_rails, *self.sizes)
        self.rail = [node[self.index] for node in nodes] if self.index < self.rails else []
        # Each node starts with the next one, so that they do not all send to the same at once.
        self.others = [(self.node + step) % len(nodes) for step in range(1, len(nodes))]
        # For each rank of this node, the ranks that it is the agent of.
        self.served: list[list[int]] = [[] for _ in nodes[self.node]]
        for other in sorted(self.places):
            self.served[self.places[self.agent(self.node, other)][1]].append(other)

    def agent(self, node: int, rank: int) -> int:
        """The rank of `node` that sends to and receives from `rank` on the node's behalf."""
        return self.nodes[node][self.places[rank][1] % self.sizes[node]]

    def stages(self, how: Reduction, source: torch.dtype, target: torch.dtype) -> Stages:
        return plan_stages(how, source, target, self.sizes, self.node)


def plan_stages(
    how: Reduction, source: torch.dtype, target: torch.dtype, sizes: Sequence[int], node: int
) -> Stages:
    """`sizes` has the number of ranks in each node, of which this rank's is number `node`."""
    wire = target
    if how.wire and narrows(how, target):
        wire = how.wire
    elif how.op == "product" and target in HALF_TYPES:
        wire = torch.float32

    # A value that is already half is scaled on arrival, in float32. One that is being narrowed
    # is scaled first, since keeping it in range is what the factor is for.
    late = how.op == "sum" and wire in HALF_TYPES and wire == source
    within = Reduction(how.op, prescale=1.0 if late else how.prescale)
    whole = Reduction(how.op, how.divisor, how.prescale if late else 1.0, how.postscale)
    if how.op != "sum" or wire not in HALF_TYPES:
        return Stages(within, wire, (), whole, whole, target, None)

    within = within._replace(divisor=sizes[node])
    weights = [float(size) for size in sizes]
    if wire == target:
        return Stages(within, wire, weights, whole, whole, target, None)
    ranks = sum(sizes)
    widen = Reduction(postscale=whole.prescale * ranks / how.divisor * how.postscale)
    return Stages(within, wire, weights, whole, Reduction(divisor=ranks), wire, widen)
