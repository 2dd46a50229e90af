"""Adaptive summation (Maleki et al., 2020): orthogonal vectors add, and parallel ones average.

Two vectors combine as (1 - a.b / 2|a|²) a + (1 - a.b / 2|b|²) b, and ranks combine in a binary
tree. Each rank holds one shard of every rank's vector, so only dot products travel at each level.
"""

import torch
from torch import Tensor

from roundel._kernels.reduction import Reduction
from roundel._transport.base import Transport
from roundel._transport.tensor_list import even_counts


def adasum(
    transport: Transport, rank: int, size: int, source: Tensor, target: Tensor, how: Reduction
) -> None:
    counts = even_counts(source.numel(), size)
    shards = source.new_empty((size, counts[rank]))
    transport.alltoall(source, [counts] * size, shards)
    vectors = shards.double() * how.prescale
    while len(vectors) > 1:
        paired = len(vectors) // 2 * 2  # An odd one out waits for the next level.
        a, b = vectors[0:paired:2], vectors[1:paired:2]
        dots = torch.stack([(a * b).sum(1), (a * a).sum(1), (b * b).sum(1)])
        transport.allreduce([dots], [dots], Reduction())
        weights = torch.where(dots[1:] == 0, 1.0, 1 - dots[0] / (2 * dots[1:])).unsqueeze(2)
        vectors = torch.cat([weights[0] * a + weights[1] * b, vectors[paired:]])
    transport.allgather([(vectors[0] * how.postscale).to(target.dtype)], [counts], [target])
