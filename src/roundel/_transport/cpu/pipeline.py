"""Runs the chunks of a collective so that later ones are prepared while earlier ones travel.

A chunk is a generator that yields wherever it would otherwise wait for the link. Only a few are
alive at once, which bounds the scratch memory.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

CPU = torch.device("cpu")
Steps = Iterator[None]
LAG = (None, None)  # Yielded before a wait: two more chunks start in the meantime.


class Scratch:
    """One chunk's buffers. They are kept, since fresh pages cost more than the sums on them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[int, Tensor] = {}
        self.taken = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        self.taken += 1
        needed, buffer = math.prod(shape) * dtype.itemsize, self._buffers.get(self.taken)
        if buffer is None or buffer.nbytes < needed:
            buffer = self._buffers[self.taken] = torch.empty(
                needed, dtype=torch.uint8, device=self._device
            )
        return buffer[:needed].view(dtype).view(shape)


class Pipeline:
    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self._spare: list[Scratch] = []

    def run(self, chunk: Callable[[int, Scratch], Steps], starts: Iterable[int]) -> None:
        """Start one chunk in each turn, and move every started one a step, the newest first."""
        waiting = iter(starts)
        active: deque[tuple[Steps, Scratch]] = deque()
        while (start := next(waiting, None)) is not None or active:
            if start is not None:
                scratch = self._spare.pop() if self._spare else Scratch(self._device)
                scratch.taken = 0
                active.appendleft((chunk(start, scratch), scratch))
            for steps, scratch in [active.popleft() for _ in range(len(active))]:
                if next(steps, steps) is None:
                    active.append((steps, scratch))
                else:
                    self._spare.append(scratch)
