"""Measures the memory that a call takes: resident memory, or that of PyTorch's GPU allocator."""

from collections.abc import Callable
from pathlib import Path

import torch


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def peak_and_kept(call: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """The bytes that `call` adds to this process's: the most, and those that its result keeps."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, _result = torch.cuda.memory_allocated(device), call()
        peak, after = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to what is in use now.
        before, _result = _status("VmRSS"), call()
        peak, after = _status("VmHWM"), _status("VmRSS")
    return peak - before, after - before
