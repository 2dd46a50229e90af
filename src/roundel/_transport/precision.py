"""Splits a reduction into a stage inside each host and a stage across hosts.

Half types may travel, but sums are formed in float32. What travels in a half type is always a
mean, which can neither overflow nor vanish, and it is weighted again on arrival.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from roundel._kernels.reduction import HALF_TYPES, Reduction


class Stages(NamedTuple):
    within: Reduction  # Gives a host's partial result, ...
    wire: torch.dtype  # ... which travels in this type.
    weights: Sequence[float]  # One for each host's partial result, or none.
    whole: Reduction  # From the partial results straight to the target.
    across: Reduction  # From the partial results to a result that travels again, ...
    result: torch.dtype  # ... in this type, ...
    widen: Reduction | None  # ... and then, if that is not the target's, to the target.


def needs_one_stage(how: Reduction, dtype: torch.dtype) -> bool:
    """Whether a host's partial sum could wrap where the final result would not."""
    exact = not dtype.is_floating_point and not dtype.is_complex
    return exact and how.op == "sum" and (how.divisor != 1 or how.postscale != 1)


def plan_stages(
    how: Reduction, source: torch.dtype, target: torch.dtype, sizes: Sequence[int], host: int
) -> Stages:
    """`sizes` has the number of ranks on each host, of which this rank's is number `host`."""
    wire = target
    if how.op == "sum" and how.wire and target.is_floating_point and target.itemsize > 2:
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

    within = within._replace(divisor=sizes[host])
    weights = [float(size) for size in sizes]
    if wire == target:
        return Stages(within, wire, weights, whole, whole, target, None)
    ranks = sum(sizes)
    widen = Reduction(postscale=whole.prescale * ranks / how.divisor * how.postscale)
    return Stages(within, wire, weights, whole, Reduction(divisor=ranks), wire, widen)
