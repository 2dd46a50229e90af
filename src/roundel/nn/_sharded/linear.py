"""`nn.Linear` with its outputs, or its inputs, divided among ranks that see the same batch."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from roundel._collectives import start
from roundel._collectives.process_set import global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._errors import MismatchError, name_ranks
from roundel.nn._sharded import pairs
from roundel.nn._sharded.layer import ShardedLayer
from roundel.nn._sharded.layout import Spread

_SAMPLE = 1024
_TOLERANCE = 0.05  # Above what nondeterministic kernels cause, and below what another batch does.
_SAME_BATCH = (
    "All ranks that shard this layer must see the same batch and draw the same dropout. Behind a "
    "data-parallel backbone, pass roundel.allgather(features) and compute the loss of that batch."
)
_SAME_LOSS = "All ranks that shard this layer must compute the same loss, on the whole batch."


class _ParallelLinear(ShardedLayer):
    @eager
    def _begin(self, tensor: Tensor, width: int) -> bool:
        """Check the call. Returns whether it is the 1st, 2nd, 4th..., on which ranks compare."""
        self._layout.require_current(self._label)
        self._check_shapes()
        if tensor.shape[-1:] != (width,):
            raise ValueError(
                f"{self._label} takes {width} features on rank {self._layout.rank}, not a tensor "
                f"of shape {tuple(tensor.shape)}. Check gather_output and split_input."
            )
        self._calls += 1
        return self._layout.size > 1 and self._calls.bit_count() == 1

    @eager
    def _compare(self, what: str, advice: str, tensor: Tensor) -> None:
        shards = self._layout.shards
        sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE | 1].float().cpu()
        (samples,), _ = start.allgather(
            [sample[None]],
            name=f"{what} of {self._label}",
            process_set=shards,
            context={"the shape": str(tuple(tensor.shape))},
            blocking=True,
        ).wait()
        apart = (samples - samples[0]).norm(dim=1) > _TOLERANCE * samples[0].norm()
        if apart.any():
            ranks = shards.ranks or []
            others = name_ranks(rank for rank, far in zip(ranks, apart, strict=True) if far)
            raise MismatchError(
                f"The {what} of {self._label} on {others} is not that of rank {ranks[0]}. {advice}"
            )

    @eager
    def _compare_gradient_later(self, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(functools.partial(self._compare, "output's gradient", _SAME_LOSS))


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes a slice of the outputs, from the same input.

    It returns that slice, ready for a `RowParallelLinear`, or with `gather_output` all outputs.
    Every rank must build it, and all ranks of `process_set` must call it together.

    Args:
        in_features: That of the whole `nn.Linear`, as are `out_features`, `bias`, `device` and
            `dtype`.

    Raises:
        MismatchError: If those ranks are seen to have different inputs or losses.
    """

    _dim = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        process_set: Spread = global_process_set,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, process_set, device, dtype)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        shards = self._layout.shards
        if comparing := self._begin(input, self.in_features):
            self._compare("input", _SAME_BATCH, input)
        input = pairs.copy_to_shards(input, process_set=shards)
        output = functional.linear(input, self.weight, self.bias)
        if self.gather_output:
            output = pairs.gather_from_shards(output, process_set=shards)
            if comparing:
                self._compare_gradient_later(output)
        return output


class RowParallelLinear(_ParallelLinear):
    """Each rank takes a slice of the inputs, and all get the whole output.

    It takes that slice, as a `ColumnParallelLinear` returns it, or with `split_input` all inputs.
    Every rank must build it, and all ranks of `process_set` must call it together.

    Args:
        in_features: That of the whole `nn.Linear`, as are `out_features`, `bias`, `device` and
            `dtype`.

    Raises:
        MismatchError: If those ranks are seen to have different inputs or losses.
    """

    _dim = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        split_input: bool = False,
        process_set: Spread = global_process_set,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, process_set, device, dtype)
        self.split_input = split_input

    def forward(self, input: Tensor) -> Tensor:
        shards = self._layout.shards
        comparing = self._begin(input, self.in_features if self.split_input else len(self.shard))
        if self.split_input:
            if comparing:
                self._compare("input", _SAME_BATCH, input)
            input = pairs.split_to_shards(input, process_set=shards)
        output = pairs.reduce_from_shards(functional.linear(input, self.weight), process_set=shards)
        if self.bias is not None:
            output = output + self.bias.to(output.dtype)
        if comparing:
            self._compare_gradient_later(output)
        return output
