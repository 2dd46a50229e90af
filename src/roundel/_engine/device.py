"""Which GPU is this rank's."""

import torch


class Home:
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
        # GPU 0 is current in every new thread, so that alone is no sign of a choice.
        if torch.cuda.is_initialized() and (current := torch.cuda.current_device()):
            self._chosen = current
        elif self._chosen is None:
            self._chosen = self._local_rank % torch.cuda.device_count()
            torch.cuda.set_device(self._chosen)  # Or pinning memory would open GPU 0 too.
        return torch.device("cuda", self._chosen)

    def settle(self, index: int | None = None) -> torch.device:
        """The GPU for collectives. If there is none yet, it is `index`, or else `device()`."""
        if not self._settled:
            device = self.device() if index is None else torch.device("cuda", index)
            if device.type != "cuda":
                raise RuntimeError("the other ranks reduce CUDA tensors, and this one has no GPU")
            self._settled = device
        return self._settled
