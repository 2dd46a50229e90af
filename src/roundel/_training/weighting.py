"""Weights for the losses of unequal batches."""

import math
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet, global_process_set


@overload
def loss_weight(count: float, *, process_set: ProcessSet = ...) -> float: ...
@overload
def loss_weight(count: Sequence[float], *, process_set: ProcessSet = ...) -> list[float]: ...
@overload
def loss_weight(count: Tensor, *, process_set: ProcessSet = ...) -> Tensor: ...


def loss_weight(count: Any, *, process_set: ProcessSet = global_process_set) -> Any:
    """The factor for a mean loss over `count` samples or tokens, so that all of them count alike.

    With it, the average of the ranks' gradients is the gradient of the joined batch. Every rank of
    `process_set` that is not in `join` must call this once for each step.

    Args:
        count: How many samples or tokens this rank's loss is the mean of. For a step of several
            backward passes, give a list with the count of each, and get a factor for each. A
            tensor stays on its device, so the host does not wait for a GPU.
        process_set: The ranks that train together.

    Raises:
        ValueError: On every rank, if any gives a number that is negative or not finite.

    Example:
        ```python
        tokens = (labels != -100).sum()
        (loss * roundel.loss_weight(tokens)).backward()
        ```
    """
    if isinstance(count, Tensor):
        counts = count.detach().double()
    else:
        counts = torch.tensor(count, dtype=torch.float64, device="cpu")
    mean = torch.where(counts < 0, math.nan, counts).sum()
    start.allreduce(
        [mean], name="loss_weight", process_set=process_set, in_place=True, blocking=True
    ).wait()
    if mean.is_cpu and not mean.isfinite():
        raise ValueError(
            "loss_weight: a rank's count is negative or not finite. "
            f"This rank's is {counts.tolist()!r:.80}."
        )
    weights = torch.where(mean == 0, 0.0, counts / mean)
    return weights.float() if isinstance(count, Tensor) else weights.tolist()
