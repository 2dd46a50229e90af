"""Allreduce of sparse tensors: ranks gather each other's indices and values, and add them up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Average, Op, op_name
from roundel._collectives.process_set import ProcessSet, global_process_set


def allreduce(
    tensors: Sequence[Tensor],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
    under_join: str | None = "active",
    context: start.Context = None,
    blocking: bool = False,
) -> Handle[list[Tensor]]:
    """Sum or average COO tensors. The results are new, coalesced and outside autograd.

    Ranks must agree on shapes, dtypes and sparse axes, and may hold any number of entries.
    Ranks in join() hold none: an average is then over the "active" ranks or over "all", and
    `under_join=None` makes the operation an error.
    """
    size = process_set._require("sparse allreduce").size
    word = op_name(op)
    if word not in ("sum", "average"):
        raise ValueError(f"A sparse tensor can be reduced with Sum or Average, not {word.title()}.")
    own = [_coalesced(tensor) for tensor in tensors]
    start.reduction_spec("sparse allreduce", own, op, prescale, postscale)
    shapes = [tuple(tensor.shape) for tensor in own]
    # A row without elements from each rank counts those that are not in join().
    presence = torch.empty((1, 0), dtype=torch.uint8, device=own[0].device if own else "cpu")
    gathering = start.allgather(
        [*(part for tensor in own for part in (tensor.indices().T, tensor.values())), presence],
        name=name,
        process_set=process_set,
        skip_joined=under_join is not None,
        context={"shape": ", ".join(map(str, shapes)), "op": word} | (context or {}),
        blocking=blocking,
    )

    @torch.inference_mode(False)  # The results may be used after that mode has ended.
    def finish(outcome: tuple[list[Any], Any]) -> list[Tensor]:
        *parts, present = outcome[0]
        divisor = 1 if word == "sum" else len(present) if under_join == "active" else size
        return [
            add_up(indices.T, values, shape, prescale, postscale, divisor)
            for indices, values, shape in zip(parts[::2], parts[1::2], shapes, strict=True)
        ]

    return gathering._then(finish)


def _coalesced(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(
            f"A sparse allreduce takes torch.sparse_coo tensors, not {found}. Call to_sparse() "
            "first, or use allreduce."
        )
    return tensor.detach().coalesce()


def add_up(
    indices: Tensor,
    values: Tensor,
    shape: tuple[int, ...],
    prescale: float,
    postscale: float,
    divisor: int,
) -> Tensor:
    """The coalesced sum of gathered entries. Half types are summed in float32."""
    dtype = values.dtype
    exact = not (dtype.is_floating_point or dtype.is_complex)
    wide = dtype if exact else torch.promote_types(dtype, torch.float32)

    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else ((x.double() if exact else x) * factor).to(wide)

    total = torch.sparse_coo_tensor(
        indices, scaled(values.to(wide), prescale), shape, check_invariants=False
    ).coalesce()
    sums = scaled(total.values(), postscale)
    if divisor != 1:
        sums = sums.div(divisor, rounding_mode="trunc" if exact else None)
    return torch.sparse_coo_tensor(
        total.indices(), sums.to(dtype), shape, check_invariants=False, is_coalesced=True
    )
