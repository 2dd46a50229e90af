"""The choices of `roundel.DiLoCo` that `DistributedOptimizer` does not have."""

import math
import numbers
from dataclasses import dataclass

from roundel._collectives.compression import Compressor, check_compressor
from roundel._training.options import whole_number


@dataclass(frozen=True)
class OuterOptions:
    every: int
    delay: int
    compression: Compressor
    outer_lr: float
    outer_momentum: float

    def __post_init__(self) -> None:
        check_compressor(self.compression)
        if whole_number("every", self.every, 1) <= whole_number("delay", self.delay, 0):
            raise ValueError(
                f"delay must be less than every, which is {self.every}, not {self.delay}: a "
                "fragment has to arrive before it is sent again."
            )
        rate, momentum = self.outer_lr, self.outer_momentum
        if not (isinstance(rate, numbers.Real) and 0 < float(rate) < math.inf):
            raise ValueError(f"outer_lr must be a positive number, not {rate!r:.80}.")
        if not (isinstance(momentum, numbers.Real) and 0 <= float(momentum) < 1):
            raise ValueError(f"outer_momentum must be from 0 to below 1, not {momentum!r:.80}.")
