"""Chooses the quickest softmax kernels that can take some operands."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor

from roundel._kernels.softmax import plain

_RESIDENT_WIDTH = 512  # The most features in a row that registers hold.
# Gluon is experimental and may change, so it is used only in releases that were tried.
_GLUON_RELEASES = ("3.6.", "3.7.", "3.8.")


def kernels_for(features: Tensor) -> ModuleType:
    """The PyTorch kernels, or the quickest of the Triton ones that can take the operands."""
    width = features.shape[1]
    # The copy engine needs rows that start on 16 bytes.
    if features.is_cuda and features.element_size() == 2 and width % 8 == 0:
        return _kernels_on(features.device, width <= _RESIDENT_WIDTH)
    return plain


@functools.cache
def _kernels_on(device: torch.device, narrow: bool) -> ModuleType:
    hopper = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    if not hopper or importlib.util.find_spec("triton") is None:
        return plain
    resident = narrow and importlib.import_module("triton").__version__.startswith(_GLUON_RELEASES)
    return importlib.import_module(f"{__package__}.{'resident' if resident else 'tiled'}")
