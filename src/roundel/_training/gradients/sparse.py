"""Sparse gradients, which are gathered instead of summed."""

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.sparse import add_up
from roundel._training.options import Options


def reduce_sparse(
    grad: Tensor | None, parameter: Tensor, name: str, process_set: ProcessSet, options: Options
) -> Tensor:
    """The sum or average of the ranks' gradients, at least one of which is not None."""
    if grad is None:
        indices = torch.empty(0, dtype=torch.int64, device=parameter.device)
        values, axes = parameter.new_empty(0, dtype=parameter.grad_dtype), 0
    else:
        grad = grad.detach().coalesce()
        indices, values, axes = grad.indices().T, grad.values(), grad.sparse_dim()
    # Flat, because a rank with no gradient cannot know how many of the axes are sparse.
    (indices, values, everyone), _ = start.allgather(
        [indices.reshape(-1), values.reshape(-1), torch.tensor([axes], device="cpu")],
        name=name,
        process_set=process_set,
        skip_joined=True,
        blocking=True,
    ).wait()
    axes = int(everyone.max())
    indices = indices.view(-1, axes).T
    values = values.view(indices.shape[1], *parameter.shape[axes:])
    counted = len(everyone) if options.under_join == "active" else process_set.size()
    divisor = counted if options.op == "average" else 1
    return add_up(indices, values, tuple(parameter.shape), 1.0, 1.0, divisor)
