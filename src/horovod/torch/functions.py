"""Horovod's functions that copy one rank's weights, optimizer state and objects."""

from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

import roundel
from roundel import ProcessSet, global_process_set
from roundel._adapter.runtime import copy_state

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]

T = TypeVar("T")


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """The root's `obj`, on every rank."""
    return roundel.broadcast_object(obj, root_rank, name=name or None, process_set=process_set)


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """A copy of every rank's `obj`, in rank order."""
    return roundel.allgather_object(obj, name=name or None)


def broadcast_parameters(
    params: Any, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Give every rank the root's values, in place. Every rank must call this.

    `params` is a `state_dict()`, or an iterable of tensors or of (name, tensor) pairs.
    """
    roundel.broadcast_parameters(params, root_rank, process_set=process_set)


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
    named = [] if model is None else list(model.named_parameters())
    copy_state(optimizer, root_rank, process_set, named)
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
