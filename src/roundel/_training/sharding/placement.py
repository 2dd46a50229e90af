"""Decides which rank holds which rows of each parameter's state. It needs no communication."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from roundel._training.rows import NO_ROWS, Rows
from roundel._training.sharding.traits import Traits

# PyTorch's CPU kernels may round the last, partial vector of a tensor differently. Pieces that
# begin at multiples of this many bytes have the same last vector as the whole.
_ALIGNMENT = 128
# A tensor is dealt out in blocks of rows. Small blocks balance better, and large ones leave each
# rank with fewer pieces to update. Only a small model gets blocks of fewer elements than this.
_BLOCK, _BLOCKS_PER_RANK = 2**16, 16

Loads = list[tuple[int, int]]  # A heap of each rank's work and its position.


class Placement:
    """For the rank at `position` among `size`. A parameter that has been placed never moves."""

    def __init__(self, size: int, position: int) -> None:
        self.size, self.position = size, position
        self.names: dict[Tensor, str] = {}
        self.holders: dict[Tensor, dict[int, Rows]] = {}  # The rows at each position that has any.
        self._shapes: dict[Tensor, tuple[int, ...]] = {}
        # Frozen parameters are balanced apart, since they may never get any state.
        self._loads = {trains: [(0, i) for i in range(size)] for trains in (True, False)}

    def rows(self, parameter: Tensor) -> Rows:
        """This rank's. It has the whole of a parameter that has not been placed."""
        holders = self.holders.get(parameter)
        return None if holders is None else holders.get(self.position, NO_ROWS)

    def has_placed(self, parameter: Tensor) -> bool:
        return self._shapes.get(parameter) == parameter.shape

    def add(self, names: Mapping[Tensor, str], trains: Mapping[Tensor, bool], kind: Traits) -> None:
        """Place the parameters that are named. Each block goes to the rank with the least work, and
        the costliest blocks go first.
        """
        self.names |= names
        for pool, loads in self._loads.items():
            parameters = [parameter for parameter in names if trains[parameter] == pool]
            total = sum(map(Tensor.numel, parameters))
            elements = min(_BLOCK, total // (_BLOCKS_PER_RANK * self.size))
            splits = kind.elementwise and self.size > 1
            steps = {p: _block_rows(p, elements) if splits else 0 for p in parameters}
            costs = {p: n * p.numel() // len(p) if n else kind.cost(p) for p, n in steps.items()}
            for parameter in sorted(parameters, key=lambda p: (-costs[p], names[p])):
                self.holders[parameter] = _deal(
                    parameter, steps[parameter], costs[parameter], loads
                )
                self._shapes[parameter] = parameter.shape


def _block_rows(parameter: Tensor, elements: int) -> int:
    """The rows in a block of about so many elements, or 0 if the parameter stays whole."""
    if not (parameter.dim() and parameter.numel() and parameter.is_contiguous()):
        return 0
    width = parameter.numel() // len(parameter)
    least = _ALIGNMENT // math.gcd(width * parameter.element_size(), _ALIGNMENT)
    rows = least * max(elements // (least * width), 1)
    return rows if rows < len(parameter) else 0


def _deal(parameter: Tensor, step: int, cost: int, loads: Loads) -> dict[int, Rows]:
    """Deal out blocks of `step` rows that each `cost` so much. A rank's blocks are adjacent."""
    blocks: Counter[int] = Counter()
    for _ in range(0, len(parameter), step) if step else [0]:
        load, position = loads[0]
        heapq.heapreplace(loads, (load + cost, position))
        blocks[position] += 1
    if len(blocks) == 1:
        return {position: None}
    holders: dict[int, Rows] = {}
    begin = 0
    for position, count in sorted(blocks.items()):
        end = min(begin + count * step, len(parameter))
        holders[position], begin = range(begin, end), end
    return holders
