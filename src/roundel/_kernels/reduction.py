"""The arithmetic of a reduction, as every kernel and transport takes it."""

from typing import NamedTuple

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = frozenset((*HALF_TYPES, torch.float32, torch.float64))


class Reduction(NamedTuple):
    """op(prescale * x0, prescale * x1, ...) / divisor * postscale, from left to right.

    Half types are reduced in float32. Integers are truncated toward zero after each factor, and
    their average is exact.
    """

    op: str = "sum"  # or "min", "max", "product"
    divisor: int = 1
    prescale: float = 1.0
    postscale: float = 1.0
    wire: torch.dtype | None = None  # What may cross between hosts or devices, if narrower.

    @classmethod
    def of(
        cls,
        op: str | None,
        ranks: int,
        prescale: float,
        postscale: float,
        wire: torch.dtype | None = None,
    ) -> "Reduction":
        """An "average" is a sum that is divided by `ranks`."""
        if op == "average":
            return cls("sum", ranks, prescale, postscale, wire)
        return cls(op or "sum", 1, prescale, postscale, wire)
