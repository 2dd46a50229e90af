"""What a parameter's `.grad` is when each rank keeps only a part of the reduced gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel._training import internals
from roundel._training.rows import Rows, take_rows

aten = torch.ops.aten
# These work element by element too, though PyTorch does not tag them so.
_ELEMENTWISE = (
    aten._to_copy,
    aten.copy_,
    aten.fill_,
    aten.masked_fill_,
    aten.zero_,
    aten.zeros_like,
)
_ZEROING = (aten.zero_, aten._foreach_zero_)


@dataclass
class Share:
    """One rank's share of a gradient. All aliases of that gradient refer to the same object."""

    name: str  # The parameter's.
    values: Tensor
    rows: Rows
    holders: Callable[[], ProcessSet]  # Gives the ranks whose shares make up the gradient.
    everyone: ProcessSet  # All that train together. With `shard_within`, that is more ranks.
    unreduced: Tensor | None = None  # What backward has added since: whole, and this rank's own.
    zeroed: bool = False  # Whether the last change was `zero_()`.


class GradientShard(Tensor):
    """It has the shape of the whole gradient, and the memory of this rank's rows.

    So scripts go on treating `.grad` as they did. Elementwise operations act on the rows, norms
    and GradScaler's check are collectives, and anything else is an error, never a partial result.
    """

    share: Share
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, share: Share, shape: Sequence[int]) -> "GradientShard":
        values = share.values
        self: GradientShard = Tensor._make_wrapper_subclass(
            cls, shape, dtype=values.dtype, device=values.device
        )
        self.share = share
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        share = self.share
        return f'GradientShard("{share.name}", shape={tuple(self.shape)}, own={share.values})'

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:  # PyTorch's own setter would leave the share as it is.
        self.copy_(value)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind in (aten.detach, aten.alias):
            return GradientShard(args[0].share, args[0].shape)
        if kind in (aten.add, aten.add_) and internals.in_gradient_hook():
            return _accumulate(func, *args, **kwargs)
        if kind is aten._foreach_norm:
            return _norms(*args, **kwargs)
        if kind is aten.linalg_vector_norm:
            return _vector_norm(*args, **kwargs)
        if kind is aten._amp_foreach_non_finite_check_and_unscale_:
            return _unscale(func, *args)
        if kind.__name__.startswith("_foreach_") and kind.__name__.endswith("_"):
            return _elementwise_on_lists(func, args, kwargs)
        if (torch.Tag.pointwise in func.tags or kind in _ELEMENTWISE) and "out" not in kwargs:
            return _elementwise(func, args, kwargs)
        raise _unsupported(func)


internals.allow_in_foreach(GradientShard)


def _unsupported(func: object) -> RuntimeError:
    return RuntimeError(
        f'{func} needs a whole gradient, and with shard="gradients" each rank keeps a part. '
        "Elementwise changes work, as do norms and roundel.nn.clip_grad_norm_ if every rank calls "
        'them. For anything else, use shard="state", which leaves the gradients whole.'
    )


def reduced_values(gradient: GradientShard) -> Tensor:
    if gradient.share.unreduced is not None:
        raise RuntimeError(
            f'The gradient of "{gradient.share.name}" includes backward passes that have not been '
            "reduced yet. Call optimizer.synchronize() on every rank first."
        )
    return gradient.share.values


def _accumulate(func: Any, gradient: Any, more: Tensor, **options: Any) -> Tensor:
    """Autograd adds this rank's own gradient, which must be reduced before it joins the share."""
    if func is not aten.add_.Tensor or not isinstance(gradient, GradientShard):
        raise RuntimeError(
            'With shard="gradients", backward(create_graph=True) cannot add to earlier gradients. '
            'Call zero_grad() first, or use shard="state".'
        )
    share = gradient.share
    if share.unreduced is None:
        share.unreduced = more.mul(options.get("alpha", 1))  # A copy: autograd may share `more`.
    elif share.unreduced.is_sparse:
        share.unreduced = more + share.unreduced
    else:
        share.unreduced.add_(more, **options)
    return gradient


def _matching(func: Any, value: Any, gradient: Any) -> Any:
    """The part of the operand `value` that lines up with this rank's share of `gradient`."""
    if not isinstance(gradient, GradientShard):
        if isinstance(value, GradientShard):
            raise _unsupported(func)
        return value
    if isinstance(value, GradientShard):
        if (value.shape, value.share.rows) != (gradient.shape, gradient.share.rows):
            raise _unsupported(func)
        return reduced_values(value)
    if isinstance(value, Tensor) and value.dim():
        whole = value if value.is_sparse else value.expand(gradient.shape)
        return take_rows(whole, gradient.share.rows)
    return value


def _note_change(func: Any, gradient: Any) -> None:
    if isinstance(gradient, GradientShard):
        gradient.share.zeroed = func.overloadpacket in _ZEROING
        if gradient.share.zeroed:
            gradient.share.unreduced = None


def _elementwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if in_place := func._schema.is_mutable:
        _note_change(func, gradient := args[0])
    else:
        gradient = next((x for x in args if isinstance(x, GradientShard)), None)
    result = func(*(_matching(func, value, gradient) for value in args), **kwargs)
    if in_place:
        return gradient
    if gradient is None or not isinstance(result, Tensor):
        raise _unsupported(func)
    return GradientShard(replace(gradient.share, values=result, zeroed=False), gradient.shape)


def _elementwise_on_lists(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for gradient in (gradients := args[0]):
        _note_change(func, gradient)

    def match(values: Any) -> Any:
        if not isinstance(values, list | tuple):
            return _matching(func, values, None)
        return [_matching(func, *pair) for pair in zip(values, gradients, strict=True)]

    func(*map(match, args), **kwargs)


def _by_holders(tensors: Sequence[Tensor]) -> dict[ProcessSet, list[GradientShard]]:
    """The shards among `tensors`, in an order that is the same on every rank."""
    shards = [tensor for tensor in tensors if isinstance(tensor, GradientShard)]
    found: dict[ProcessSet, list[GradientShard]] = {}
    for shard in sorted(shards, key=lambda shard: shard.share.name):
        found.setdefault(shard.share.holders(), []).append(shard)
    return found


def _combine(
    tensor: Tensor, op: str, what: str, shards: list[GradientShard], among: ProcessSet
) -> None:
    start.allreduce(
        [tensor],
        op=op,
        name=f"{what} of sharded gradients",
        process_set=among,
        in_place=True,
        under_join=None,
        context={"the gradients": ", ".join(shard.share.name for shard in shards)},
        blocking=True,
    ).wait()


def _unscale(func: Callable[..., None], grads: list[Tensor], found: Tensor, scale: Tensor) -> None:
    """GradScaler's check, after which all ranks skip the step or none does."""
    func([reduced_values(g) if isinstance(g, GradientShard) else g for g in grads], found, scale)
    for holders, shards in _by_holders(grads).items():
        _combine(found, "max", "the overflow check", shards, holders)


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    if not ord > 0:
        raise _unsupported(f"A norm of order {ord}")
    norms: dict[int, Tensor] = {}
    for holders, shards in _by_holders(tensors).items():
        own = torch.stack([_own_norm(reduced_values(shard), ord) for shard in shards]).double()
        power = 1 if ord == math.inf else ord
        total = own**power
        _combine(total, "max" if ord == math.inf else "sum", "the norms", shards, holders)
        # Copies that are cut differently round differently, and clipping would drive them apart.
        for everyone in dict.fromkeys(shard.share.everyone for shard in shards):
            if everyone is not holders:
                _combine(total, "max", "the copies' norms", shards, everyone)
        for shard, norm in zip(shards, total ** (1 / power), strict=True):
            norms[id(shard)] = norm.to((dtype or shard.dtype).to_real())
    return [
        norms[id(x)] if id(x) in norms else torch.linalg.vector_norm(x, ord, dtype=dtype)
        for x in tensors
    ]


def _own_norm(values: Tensor, order: float) -> Tensor:
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not values.numel():
        return values.new_zeros((), dtype=dtype.to_real())
    norm: Tensor = torch.linalg.vector_norm(values, order, dtype=dtype)
    return norm


def _vector_norm(
    gradient: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if keepdim or (dim and len(dim) < gradient.dim()) or "out" in options:
        raise _unsupported("A norm along an axis")
    return _norms([gradient], ord, **options)[0]
