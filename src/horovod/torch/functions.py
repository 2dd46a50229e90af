"""Horovod's functions that copy one rank's weights, optimizer state and objects."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from horovod.torch._moving import allgather_object, broadcast_object
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._training import copying

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


def broadcast_parameters(
    params: Any, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Give every rank the root's values, in place. Every rank must call this.

    `params` is a `state_dict()`, or an iterable of tensors or of (name, tensor) pairs.
    """
    copying.broadcast_parameters(params, root_rank, process_set=process_set)


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give every rank the root's optimizer state and options. Every rank must call this.

    No step is taken. If there is no state yet, trainable parameters get a zero gradient, which
    scripts rely on: a sparse one for the sparse embeddings of `model`.
    """
    copying.broadcast_optimizer_state(optimizer, root_rank, process_set=process_set)
    if any(optimizer.state.values()):
        return
    tables = (nn.Embedding, nn.EmbeddingBag)
    modules = () if model is None else model.modules()
    sparse = {id(m.weight) for m in modules if isinstance(m, tables) and m.sparse}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.grad is None:
                zeros = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
                is_sparse = id(parameter) in sparse or isinstance(optimizer, torch.optim.SparseAdam)
                parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
