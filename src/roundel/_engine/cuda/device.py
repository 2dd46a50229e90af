"""Which GPU is this rank's, and which stream is current there."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext

import torch

_thread = threading.local()
_STAY = nullcontext()


def current_stream(index: int) -> torch.cuda.Stream:
    """As `torch.cuda.current_stream`, which takes as long as a kernel's launch."""
    return _stream_at(index, torch._C._cuda_getCurrentRawStream(index))


@functools.lru_cache(maxsize=256)
def _stream_at(index: int, address: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(index)


def using(index: int) -> AbstractContextManager[object]:
    """As `torch.cuda.device`, and quicker where that GPU is current already."""
    return _STAY if torch._C._cuda_getDevice() == index else torch.cuda.device(index)


def current_index() -> int:
    """The GPU that the script has made current: 0 if it has not, as in every new thread."""
    if (index := getattr(_thread, "index", None)) is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return index


def work_for(index: int) -> None:
    """This thread works for one whose `current_index` is `index`, and chooses nothing itself."""
    _thread.index = index


class RankDevice:
    """A rank's collectives all run on one GPU: that of the first CUDA tensor that it submits."""

    def __init__(self, local_rank: int) -> None:
        self._local_rank = local_rank
        self._chosen: int | None = None
        self._settled: torch.device | None = None

    def device(self) -> torch.device:
        """Until a collective has settled it: the GPU that the script set, or one by local rank."""
        if self._settled:
            return self._settled
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if current := current_index():
            self._chosen = current
        elif self._chosen is None:
            default = self._local_rank % torch.cuda.device_count()
            if hasattr(_thread, "index"):
                return torch.device("cuda", default)
            torch.cuda.set_device(default)  # Or pinning memory would open GPU 0 too.
            self._chosen = default
        return torch.device("cuda", self._chosen)

    def settle(self, index: int | None = None) -> torch.device:
        """The GPU for collectives. If there is none yet, it is `index`, or else `device()`."""
        if not self._settled:
            device = self.device() if index is None else torch.device("cuda", index)
            if device.type != "cuda":
                raise RuntimeError("the other ranks reduce CUDA tensors, and this one has no GPU")
            self._settled = device
        return self._settled
