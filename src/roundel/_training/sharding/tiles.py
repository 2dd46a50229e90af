"""Shows an elementwise optimizer its large CPU tensors as tiles that fit in the cache.

An unfused step makes about ten passes over a tensor, and allocates temporaries as large. Tile by
tile, only the first pass reads main memory, and the temporaries are small. The bits are the same.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

TILE = 2**17  # Elements for each thread. Smaller tiles cost more in Python than they save.


def _can_be_tiled(parameter: Tensor, state: dict[str, Any] | None, length: int) -> bool:
    """There is no state before the first step, which has to make it in the parameter's shape."""
    if not (state and parameter.is_cpu and parameter.numel() > length):
        return False
    tensors = [parameter, parameter.grad, *state.values()]
    return all(isinstance(x, Tensor) and not x.is_sparse and x.is_contiguous() for x in tensors)


def _tiles(parameter: Tensor, state: dict[str, Tensor], length: int) -> dict[Tensor, Any]:
    """Each tile with its state. The first has the scalars themselves, such as the step count."""
    assert parameter.grad is not None
    tiles = parameter.detach().view(-1).split(length)
    for tile, grad in zip(tiles, parameter.grad.detach().view(-1).split(length), strict=True):
        tile.grad = grad
    columns = {
        key: x.view(-1).split(length) if x.dim() else [x, *(x.clone() for _ in tiles[1:])]
        for key, x in state.items()
    }
    return {tile: {key: each[i] for key, each in columns.items()} for i, tile in enumerate(tiles)}


@contextlib.contextmanager
def tiled(optimizer: Optimizer) -> Iterator[None]:
    """For PyTorch's elementwise optimizers only, all of which change their state in place."""
    length, state = TILE * torch.get_num_threads(), optimizer.state
    lists = [group["params"] for group in optimizer.param_groups]
    added: dict[Tensor, Any] = {}
    try:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            if group.get("fused") or group.get("foreach") or len(set(parameters)) < len(parameters):
                continue
            group["params"] = []
            for p in parameters:
                large = _can_be_tiled(p, state.get(p), length)
                tiles = _tiles(p, state[p], length) if large else {}
                group["params"] += tiles or [p]
                added |= tiles
        state.update(added)
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters
        for tile in added:
            state.pop(tile, None)
