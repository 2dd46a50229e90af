"""Keeps `torch.save`, `torch.load` and pickle from holding the GIL while a GPU waits for a peer.

They copy a storage from or to a GPU with the GIL held, and that copy waits for the current stream.
If the stream is waiting for a lost peer, no thread could end its wait. But PyTorch first offers
each storage to the functions of `register_package`, and these wait for the stream without the GIL.
"""

import functools
from typing import Any

import torch

_PRIORITY = 17  # PyTorch's functions for CUDA have 20, and no two may have the same.


def _before_saving(storage: Any) -> None:
    _wait_for(storage.device)


def _before_loading(storage: Any, location: str) -> None:
    if location.startswith("cuda"):
        _wait_for(torch.device(location))


def _wait_for(device: torch.device) -> None:
    """PyTorch has its own error for a GPU that does not exist."""
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        torch.cuda.current_stream(device).synchronize()


@functools.cache
def wait_without_the_gil() -> None:
    torch.serialization.register_package(_PRIORITY, _before_saving, _before_loading)
