"""Checks each rank's batch and tells the others, so that one rank's fault is raised on all."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._errors import by_rank
from roundel.nn._sharded import exchange

# Labels and token ids are checked in NumPy, whose calls are quicker than PyTorch's, because the
# GPU waits.
Indices = NDArray[np.int64]
NO_INDICES: Indices = np.empty(0, np.int64)


class Header(NamedTuple):
    """What each rank sends ahead of its indices."""

    wants_features: int = 0
    recomputes: int = 0
    seed: int = 0
    rows: int = 0


def gather(
    label: str,
    name: str,
    process_set: ProcessSet,
    fault: str | None,
    header: Header,
    indices: Indices,
    context: dict[str, int | str],
) -> tuple[list[Header], list[Indices]]:
    """Every rank's header and indices. The ranks must agree on `label` and `context`."""
    message = np.concatenate([np.array([bool(fault), *header], np.int64), indices])
    joined, lengths = exchange.gather(
        torch.from_numpy(message), process_set, name, {"the layer": label} | context
    )
    messages = np.split(joined.numpy(), list(accumulate(lengths[:-1])))
    if any(message[0] for message in messages):
        faults = gather_objects(fault, f"{name} faults", process_set)
        table = by_rank({rank: fault for rank, fault in faults.items() if fault})
        raise ValueError(f"{label} cannot take this batch.\n{table}")
    end = 1 + len(header)
    return [Header(*m[1:end].tolist()) for m in messages], [m[end:] for m in messages]


def fetch(indices: Tensor) -> Callable[[], Indices]:
    """Start to copy them to the host. The result waits for that, and not for later work."""
    copy = indices.flatten().long().to("cpu", non_blocking=indices.is_cuda)
    copied = torch.cuda.current_stream(indices.device).record_event() if indices.is_cuda else None

    def wait() -> Indices:
        if copied:
            copied.synchronize()
        return copy.numpy()

    return wait


def fault_in_features(features: Tensor, weight: Tensor) -> str | None:
    if not isinstance(features, Tensor) or not features.is_floating_point():
        return f"features must be a floating-point tensor, not {_kind(features)}."
    if features.shape[-1:] != weight.shape[1:]:
        return f"features have the shape {tuple(features.shape)}, not (..., {weight.shape[1]})."
    if features.device != weight.device:
        return f"features are on {features.device}, and the layer is on {weight.device}."
    return None


def fault_in_integers(what: str, indices: Tensor) -> str | None:
    if not isinstance(indices, Tensor) or (
        indices.numel() and (indices.is_floating_point() or indices.is_complex())
    ):
        return f"{what} must be a tensor of integers, not {_kind(indices)}."
    return None


def fault_in_labels(labels: Tensor, features: Tensor) -> str | None:
    if fault := fault_in_integers("labels", labels):
        return fault
    if labels.shape != features.shape[:-1]:
        return (
            f"labels have the shape {tuple(labels.shape)}, and features of shape "
            f"{tuple(features.shape)} need {tuple(features.shape[:-1])}."
        )
    return None


def fault_in_range(what: str, indices: Indices, count: int, or_else: str = "") -> str | None:
    if not len(wrong := indices[(indices < 0) | (indices >= count)]):
        return None
    return (
        f"the {what} {int(wrong[0])} is out of range ({len(wrong)} in all). "
        f"{what.capitalize()}s go from 0 to {count - 1}{or_else}."
    )


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__
