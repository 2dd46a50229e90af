"""Chooses the quickest softmax kernels that can take some operands."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor

from roundel._kernels.softmax import plain, rows

_RESIDENT_WIDTH = 512  # The most features in a row that registers hold.
# Gluon is experimental and may change, so it is used only in releases that were tried.
_GLUON_RELEASES = ("3.6.", "3.7.", "3.8.")


def kernels_for(features: Tensor, softcap: float | None = None) -> ModuleType:
    """For blocks of classes: the PyTorch kernels, or the quickest Triton ones that will do."""
    if softcap is not None:
        return plain
    return _class_kernels(features.device, features.dtype, features.shape[1])


def has_resident_kernels(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    return _class_kernels(device, dtype, width).__name__.endswith(".resident")


def row_kernels_for(operand: Tensor) -> ModuleType:
    """For blocks of rows: the Triton kernels where they can run, or else the PyTorch ones."""
    if operand.is_cuda and operand.dtype != torch.float64:
        return _row_kernels_on(operand.device)
    return rows


@functools.cache
def _row_kernels_on(device: torch.device) -> ModuleType:
    # Triton supports NVIDIA's GPUs from Ampere on.
    if torch.cuda.get_device_capability(device)[0] < 8 or not importlib.util.find_spec("triton"):
        return rows
    return importlib.import_module(f"{__package__}.rows_triton")


def _class_kernels(device: torch.device, dtype: torch.dtype, width: int) -> ModuleType:
    # The copy engine needs rows that start on 16 bytes.
    if device.type == "cuda" and dtype.itemsize == 2 and width % 8 == 0:
        return _kernels_on(device, width <= _RESIDENT_WIDTH)
    return plain


@functools.cache
def _kernels_on(device: torch.device, narrow: bool) -> ModuleType:
    hopper = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    if not hopper or importlib.util.find_spec("triton") is None:
        return plain
    resident = narrow and importlib.import_module("triton").__version__.startswith(_GLUON_RELEASES)
    return importlib.import_module(f"{__package__}.{'resident' if resident else 'tiled'}")
