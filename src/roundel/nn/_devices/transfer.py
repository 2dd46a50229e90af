"""Moves tensors between devices."""

import torch
from torch import Tensor


def move(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)
