"""The four collectives of a tensor-parallel layer. In each pair, one is the other's backward.

Outside such a layer, all ranks of the set hold the same tensors and compute the same loss, which
counts once. That differs from `roundel.allreduce` and the like, whose backward differentiates
the sum of all ranks' losses, and so would give gradients too large by the number of ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._transport.tensor_list import even_counts

Collective = Callable[[Tensor], Tensor]


class Pair(torch.autograd.Function):
    """Applies the collective `forward`, whose gradient is the collective `backward`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.reverse = backward, forward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return Pair.apply(gradient, *ctx.reverse), None, None


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _summing(name: str, process_set: ProcessSet) -> Collective:
    options: dict[str, Any] = {"name": name, "process_set": process_set, "blocking": True}
    return lambda x: start.allreduce([x], op="sum", under_join=None, **options).wait()[0]


class _Slicing:
    """Splits an axis into `counts` and joins it again. `gather` learns the ranks' counts."""

    def __init__(self, name: str, dim: int, process_set: ProcessSet, counts: Sequence[int]) -> None:
        self.name, self.dim, self.process_set, self.counts = name, dim, process_set, counts

    def split(self, tensor: Tensor) -> Tensor:
        part = tensor.split(list(self.counts), self.dim)[self.process_set.rank()]
        return part.clone(memory_format=torch.contiguous_format)

    def gather(self, tensor: Tensor) -> Tensor:
        (whole,), (self.counts,) = start.allgather(
            [tensor.movedim(self.dim, 0)],
            name=self.name,
            process_set=self.process_set,
            context={"dim": self.dim % tensor.dim()},
            blocking=True,
        ).wait()
        return whole.movedim(0, self.dim).clone(memory_format=torch.contiguous_format)


def _paired(
    tensor: Tensor, forward: Collective, backward: Collective, process_set: ProcessSet, what: str
) -> Tensor:
    if len(process_set._require(what).ranks) == 1:
        return tensor
    return Pair.apply(tensor, forward, backward)


@eager
def copy_to_shards(tensor: Tensor, *, process_set: ProcessSet = global_process_set) -> Tensor:
    """Return `tensor`, which must be the same on all ranks. Backward sums the ranks' gradients.

    Every rank of `process_set` must call this, and run backward through it.

    Raises:
        MismatchError: In backward, if the ranks' shapes or dtypes differ.
    """
    summing = _summing("gradient of copy_to_shards", process_set)
    return _paired(tensor, _same, summing, process_set, "copy_to_shards")


@eager
def reduce_from_shards(tensor: Tensor, *, process_set: ProcessSet = global_process_set) -> Tensor:
    """Return the sum of all ranks' tensors. Backward passes the gradient on unchanged.

    Every rank of `process_set` must call this.

    Raises:
        MismatchError: If the ranks' shapes or dtypes differ.
    """
    what = "reduce_from_shards"
    return _paired(tensor, _summing(what, process_set), _same, process_set, what)


@eager
def split_to_shards(
    tensor: Tensor, dim: int = -1, *, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return this rank's slice of `tensor`, which must be the same on all ranks.

    The slices are those of `torch.tensor_split` along `dim`. Backward joins the ranks' gradients,
    so every rank of `process_set` must call this, and run backward through it.

    Raises:
        MismatchError: In backward, if the ranks' dtypes or other axes differ.
    """
    counts = even_counts(tensor.size(dim), process_set.size())
    slicing = _Slicing("gradient of split_to_shards", dim, process_set, counts)
    return _paired(tensor, slicing.split, slicing.gather, process_set, "split_to_shards")


@eager
def gather_from_shards(
    tensor: Tensor, dim: int = -1, *, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Join all ranks' tensors along `dim`, where sizes may differ. Backward takes a slice.

    Every rank of `process_set` must call this.

    Raises:
        MismatchError: If the ranks' dtypes or other axes differ.
    """
    slicing = _Slicing("gather_from_shards", dim, process_set, ())
    return _paired(tensor, slicing.gather, slicing.split, process_set, "gather_from_shards")
