"""Chooses between the Triton packer and its PyTorch twin."""

import functools
import importlib

import torch

from roundel._kernels.packing import ALIGNMENT, Packer, PaddedList


@functools.cache
def fused_packer(device: torch.device) -> Packer:
    """The packer that uses Triton, or its twin if that fails on `device`, which must be current."""
    try:
        packer: Packer = importlib.import_module("roundel._kernels.packing_triton").TritonPacker()
        # Triton may import and still lack a C compiler, or support for this GPU.
        trial = torch.zeros(2, ALIGNMENT, device=device, dtype=torch.float32)
        packer.pack(PaddedList([trial[0]]), 0, trial[1])
    except Exception as error:
        packer = Packer()
        packer.no_triton = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return packer
