"""Chooses between the Triton packer and its PyTorch twin."""

import functools
import importlib

import torch

from roundel._kernels.packing import ALIGNMENT, Packer, PaddedList


@functools.cache
def fused_packer(device: torch.device) -> Packer | str:
    """The packer that uses Triton, or why it cannot run on `device`, which must be current."""
    try:
        packer: Packer = importlib.import_module("roundel._kernels.packing_triton").TritonPacker()
        # Triton may import and still lack a C compiler, or support for this GPU.
        trial = torch.zeros(2, ALIGNMENT, device=device, dtype=torch.float32)
        packer.pack(PaddedList([trial[0]]), 0, trial[1])
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
    return packer
