"""Which of some CUDA tensors hold an infinity or a NaN, told to the host without a copy."""

from collections import defaultdict, deque
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from roundel._kernels.packers import fused_packer
from roundel._kernels.packing import Packer, PaddedList

# Memory of flags that nobody will read, by length. It is never freed, since a kernel may be yet
# to write there.
_spare: dict[int, deque[tuple[Tensor, memoryview, torch.Event | None]]] = defaultdict(deque)


class Flags:
    """An int32 for each tensor, in pinned memory, where kernels write directly.

    Whoever queues such a kernel sets `written` to an event that follows it.
    """

    def __init__(self, count: int) -> None:
        spare = _spare[count]
        try:
            words, view, written = spare.popleft()
        except IndexError:
            words, view = _allocate(count)
        else:
            if written and not written.query():
                spare.append((words, view, written))
                words, view = _allocate(count)
        view[:] = bytes(len(view))
        self.words, self._view, self._spare = words, view, spare
        self.written: torch.Event | None = None

    def __del__(self) -> None:
        if hasattr(self, "written"):
            self._spare.append((self.words, self._view, self.written))

    def scan(self, tensors: Sequence[Tensor]) -> None:
        """Look at `tensors` in a pass of its own, on the current stream of the first one's GPU."""
        device = tensors[0].device
        kinds = set(map(attrgetter("dtype", "device"), tensors))
        with torch.cuda.device(device.index):
            uniform = len(kinds) == 1 and all(map(Tensor.is_contiguous, tensors))
            packer = fused_packer(device) if uniform else Packer()
            packer.scan(PaddedList(tensors), self.words)
            self.written = torch.cuda.current_stream().record_event()

    def arrived(self, *, wait: bool = False) -> bool:
        if self.written and wait:
            self.written.synchronize()
        if self.written and self.written.query():
            self.written = None
        return not self.written

    def first(self) -> int | None:
        """The first tensor that is not finite, once the flags have arrived."""
        at = self._view.tobytes().find(1)
        return None if at < 0 else at // self.words.itemsize


def _allocate(count: int) -> tuple[Tensor, memoryview]:
    with torch.inference_mode(False):
        words = torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=True)
    return words, words.numpy().data.cast("B")
