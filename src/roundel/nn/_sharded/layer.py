"""What all sharded layers share: a linear map of which each rank holds one slice."""

import gc
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from roundel._collectives import start
from roundel._errors import name_ranks
from roundel._log import log
from roundel._training.internals import unshared
from roundel._training.locality import Locality, locality_of, set_locality
from roundel._transport.tensor_list import span_of
from roundel.nn._sharded import clipping, exchange, seeded
from roundel.nn._sharded.layout import Layout, Spread

Dense = TypeVar("Dense", bound=nn.Module)


class Shard(NamedTuple):
    """A shard is `span` of axis `dim`, which has `length` entries in the whole tensor."""

    dim: int
    length: int
    span: range

    def whole(self, shape: torch.Size) -> list[int]:
        return [self.length if axis == self.dim else n for axis, n in enumerate(shape)]

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.span.start, len(self.span))


class ShardedLayer(nn.Module):
    """Has the parameters of `nn.Linear`, under the same names, split along the weight's `_dim`."""

    _dim: ClassVar[int]
    weight: nn.Parameter
    bias: nn.Parameter | None

    @torch.inference_mode(False)
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        spread: Spread,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = map(operator.index, (in_features, out_features))
        if min(in_features, out_features) < 1:
            raise ValueError(f"{self._label} needs sizes of at least 1.")
        self._layout = Layout.of(spread, self._label)
        self._calls = 0
        shape = self._weight_shape
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        )
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """A layer with the weights of rank 0's `linear`. Every rank must call this.

        The layer keeps no reference to `linear`, so it is not tied to any module that shares the
        weights of `linear`. A warning says so.

        Args:
            linear: The dense layer, which is left as it is.
            **options: The constructor's keyword arguments.

        Raises:
            TypeError: If `linear` is not an `nn.Linear`.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear takes an nn.Linear, not {type(linear).__name__}.")
        sizes = linear.in_features, linear.out_features, linear.bias is not None
        return cls._from_dense(linear, "from_linear", sizes, options)

    @classmethod
    @torch.inference_mode(False)
    def _from_dense(
        cls,
        dense: nn.Linear | nn.Embedding,
        what: str,
        sizes: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Self:
        device = options.pop("device", None) or dense.weight.device
        options = {"dtype": dense.weight.dtype} | options | {"device": "meta"}
        layer = cls(*sizes, **options)
        layer.to_empty(device=device)
        for name, parameter in layer.named_parameters():
            if (other := _tied_module(dense, name)) is not None and layer._layout.rank == 0:
                log.warning(
                    "%s unties a shared weight: the %s of the %s is shared with %s, and %s trains "
                    "a copy of its own. To keep a tie between an embedding and a head, shard both "
                    "and assign one's weight to the other.",
                    what,
                    name,
                    type(dense).__name__,
                    type(other).__name__,
                    layer._label,
                )
            whole = getattr(dense, name)
            parameter.requires_grad_(whole.requires_grad)
            if not parameter.is_meta:
                layer._copy_from_rank_0(name, whole.detach(), parameter)
        return layer

    @torch.no_grad()
    def _copy_from_rank_0(self, name: str, whole: Tensor, out: Tensor) -> None:
        layout, shard = self._layout, self._shards().get(name)
        for position in range(layout.size if shard else 1):
            part = whole
            if shard:
                part = shard._replace(span=span_of(shard.length, position, layout.size)).of(whole)
            if layout.job_size > 1:  # Rank 0 may be the only one that has loaded trained weights.
                label, context = f"sharding a {name}", {"the layer": self._label}
                (part,) = start.broadcast([part], 0, name=label, context=context).wait()  # type: ignore[arg-type]
            if not shard or position == layout.position:
                out.copy_(part)

    def to_linear(self) -> nn.Linear:
        """An `nn.Linear` with a copy of the whole weight and bias: the reverse of `from_linear`.

        All ranks that share the layer must call this, and each gets the whole. Options that
        `nn.Linear` lacks, such as a soft cap or a margin, are not carried over.
        """
        sizes = self.in_features, self.out_features, self.bias is not None
        return self._filled(nn.Linear(*sizes, device="meta"))

    @torch.inference_mode(False)
    def _filled(self, dense: Dense) -> Dense:
        for name, parameter in self.named_parameters(recurse=False):
            setattr(dense, name, nn.Parameter(self._whole(name), parameter.requires_grad))
        return dense.train(self.training)

    def _whole(self, name: str) -> Tensor:
        """A new tensor with all ranks' parts of that parameter."""
        self._layout.require_current(self._label)
        self._check_shapes()
        part, shard = getattr(self, name).detach(), self._shards().get(name)
        if not shard or self._layout.size == 1:
            return part.clone()
        label, context = f"joining a {name}", {"the layer": self._label}
        joined, _ = exchange.gather(part.movedim(shard.dim, 0), self._layout.shards, label, context)  # type: ignore[arg-type]
        return joined.movedim(0, shard.dim).contiguous()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw from `nn.Linear`'s distribution. A seed gives the same on any number of ranks."""
        if self.weight.is_meta:
            return
        bound = 1 / math.sqrt(self.in_features)
        rows = self.shard if self._dim == 0 else range(self.out_features)
        columns = self.shard if self._dim == 1 else range(self.in_features)
        seeded.fill_uniform(
            self.weight, seeded.draw_seed(), self.in_features, rows, columns, -bound, bound
        )
        if self.bias is not None:
            seeded.fill_uniform(
                self.bias[:, None], seeded.draw_seed(), 1, rows, range(1), -bound, bound
            )

    @property
    def shard(self) -> range:
        """Which of the classes, outputs or inputs this rank holds."""
        return self._layout.span(self._length)

    @property
    def _length(self) -> int:
        return (self.out_features, self.in_features)[self._dim]

    @property
    def _weight_shape(self) -> tuple[int, int]:
        held = len(self.shard)
        return (held, self.in_features) if self._dim == 0 else (self.out_features, held)

    def _shape_fault(self, **given: Tensor | None) -> str | None:
        """Why the weight and the bias, or the tensors `given` for them, are not this rank's."""
        shapes = {"weight": self._weight_shape, "bias": self._weight_shape[:1]}
        for name, tensor in (given or {"weight": self.weight, "bias": self.bias}).items():
            if tensor is not None and name in shapes and tensor.shape != shapes[name]:
                return (
                    f"The {name} has the shape {tuple(tensor.shape)}, and the shard of rank "
                    f"{self._layout.rank} has {shapes[name]}. Pass whole tensors to from_linear() "
                    "or load_state_dict(). A shard cannot be tied to a layer that is not sharded."
                )
        return None

    def _check_shapes(self, **given: Tensor | None) -> None:
        if fault := self._shape_fault(**given):
            raise ValueError(f"{self._label}: {fault}")

    @property
    def _label(self) -> str:
        return f"{type(self).__name__}({self.in_features}, {self.out_features})"

    def extra_repr(self) -> str:
        shard = f"{self.shard.start}:{self.shard.stop}"
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {shard=!s}"

    def _shards(self, layout: Layout | None = None) -> dict[str, Shard]:
        """The parameters that are shards, as they are or as they would be under `layout`."""
        shard = Shard(self._dim, self._length, (layout or self._layout).span(self._length))
        names = ("weight", "bias") if self._dim == 0 else ("weight",)
        return {name: shard for name in names if self._parameters.get(name) is not None}

    def _reshard(self, layout: Layout) -> None:
        """Take the shapes of `layout`, with unset values. The parameters stay the same objects."""
        self._layout, self._calls = layout, 0
        for name in self._shards():
            parameter = getattr(self, name)
            resize_(parameter, parameter.new_empty(self._weight_shape[: parameter.dim()]))
        self._mark()

    def _mark(self) -> None:
        """Mark the shards as not replicated. PyTorch drops that whenever it replaces one."""
        for name in self._shards():
            set_locality(getattr(self, name), Locality(self._layout.replicas, self._layout.shards))
        if self._layout.size > 1:
            clipping.watch(self)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._check_shapes(**{name: param})
        held = None if param is None else locality_of(param)
        if held and held.shards and held.shards.ranks != self._layout.shards.ranks:
            raise ValueError(
                f"{self._label} is sharded over {name_ranks(self._layout.shards.ranks or ())}, and "
                f"this {name} over {name_ranks(held.shards.ranks or ())}. Layers that share a "
                "parameter need the same process_set."
            )
        super().register_parameter(name, param)
        self._mark()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["shard"] = self.shard.start, self.shard.stop

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes this rank's shard or the whole tensor, and refuses another rank's shard."""
        own = self.shard.start, self.shard.stop
        saved = tuple(local_metadata.get("shard", own))
        for name, shard in self._shards().items():
            value, shape = state_dict.get(prefix + name), getattr(self, name).shape
            if not isinstance(value, Tensor):
                continue
            if list(value.shape) == shard.whole(shape):
                part = shard.of(value)
                keeps = local_metadata.get("assign_to_params_buffers") and part.shape != value.shape
                state_dict[prefix + name] = part.contiguous().clone() if keeps else part
            elif saved != own:
                error_msgs.append(
                    f'"{prefix}{name}" is the shard {saved[0]}:{saved[1]} of {self._label}, and '
                    f"rank {self._layout.rank} holds {own[0]}:{own[1]}. One rank's state_dict() "
                    "has only its own shard: use roundel.checkpoint.save() and load()."
                )
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._mark()


def resize_(parameter: Tensor, values: Tensor) -> None:
    """Give it `values` of another shape. It stays the object that an optimizer may hold."""
    parameter.grad = None
    # Only a change of dtype makes autograd forget the shape that old graphs recorded.
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` is a `kind` that has no `forward` of its own."""
    return isinstance(module, kind) and getattr(module.forward, "__func__", None) is kind.forward


def _tied_module(dense: nn.Module, name: str) -> nn.Module | None:
    """Another module whose parameter is the same one, or begins in the same memory.

    Only the garbage collector knows all modules. Reference counts spare most searches.
    """
    own: dict[str, Any] = dense._parameters
    if own.get(name) is None or (sys.getrefcount(own[name]) <= 2 and unshared([own[name]])):
        return None
    address = _address(own[name])
    for other in (x for x in gc.get_objects() if issubclass(type(x), nn.Module)):
        held = vars(other).get("_parameters", own)
        if held is not own and address in map(_address, held.values()):
            return other
    return None


def _address(parameter: Any) -> int:
    """Of its memory; or of the object itself if it has none, as on the meta device."""
    dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return (dense and parameter.data_ptr()) or id(parameter)


def sharded_layers(model: nn.Module) -> list[ShardedLayer]:
    return [module for module in model.modules() if isinstance(module, ShardedLayer)]
