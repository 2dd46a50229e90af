"""The state of the global random number generators."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn


def _gpu(model: nn.Module) -> torch.device:
    """The rank's GPU: the model's, which need not be the current one."""
    return next((p.device for p in model.parameters() if p.is_cuda), torch.device("cuda"))


def get_states(model: nn.Module) -> dict[str, Any]:
    """The entry for the GPU is None if CUDA has not been started."""
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(_gpu(model)) if torch.cuda.is_initialized() else None,
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words), gauss),
    }


def set_states(model: nn.Module, states: Mapping[str, Any]) -> None:
    """A generator whose entry is None is left alone."""
    if states["torch"] is not None:
        torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"], _gpu(model))
    if states["numpy"] is not None:
        np.random.set_state(states["numpy"])
    if states["python"] is not None:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
