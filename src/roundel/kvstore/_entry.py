"""What a store keeps for each key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from roundel._kernels.residual import Residual

Key = int | str
Options = dict[str, Any]


@dataclass(eq=False)
class Entry:
    key: Key
    value: torch.nn.Parameter  # Dense, contiguous, and shared with no array of the caller's.
    half_type: torch.dtype | None  # The dtype given to init(), if `value` is a float32 master copy.
    is_numpy: bool
    pending: "Push | None" = None
    residual: Residual = field(default_factory=Residual)  # What compression has yet to send.


@dataclass(eq=False)
class Push:
    """A push that has started, and is not yet part of the stored value."""

    entry: Entry
    options: Options  # The optimizer's at the time of the push, which a schedule may since change.
    priority: int
    total: Callable[[], Tensor]  # Waits for the sum. The store may overwrite that tensor.


@dataclass(eq=False)
class Update:
    """A push whose sum has arrived. `total` is dense, or sparse by rows and coalesced."""

    entry: Entry
    options: Options
    total: Tensor


def rows_of(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """The sparse tensor that has `values` in `rows`, which are sorted and distinct."""
    return torch.sparse_coo_tensor(
        rows[None], values, shape, check_invariants=False, is_coalesced=True
    )
