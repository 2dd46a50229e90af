"""One gradient norm for a model whose parameters are spread over ranks.

Ranks that each clipped by the norm of what they hold would scale the backbone differently, and
drift apart. So `torch.nn.utils.clip_grad_norm_`, which trainers call for the user, is patched to
find the shards among the gradients that it is given. Without any, it does what it always did.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad

from roundel._collectives.process_set import ProcessSet
from roundel._kernels.softmax.plain import wide
from roundel._training.locality import locality_of
from roundel.nn._sharded import exchange

_layers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _shards_of(parameters: Iterable[Tensor]) -> dict[int, ProcessSet]:
    """The ranks that share each gradient that is a shard, by the gradient's id."""
    return {
        id(parameter.grad): locality.shards
        for parameter in parameters
        if (locality := locality_of(parameter)) and locality.shards and parameter.grad is not None
    }


def _norm(tensor: Tensor, order: float) -> Tensor:
    """In parts on the CPU, where one long sum loses digits and a cast copies the tensor."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.float64)
    parts = [tensor] if tensor.is_cuda else tensor.flatten().split(1 << 18)
    norms = [torch.linalg.vector_norm(part, order, dtype=wide(part.dtype)) for part in parts]
    return torch.linalg.vector_norm(torch.stack(norms).double(), order)  # type: ignore[no-any-return]


@torch.no_grad()
def _total_norm(
    gradients: Sequence[Tensor],
    shards: dict[int, ProcessSet],
    order: float,
    error_if_nonfinite: bool,
    foreach: bool | None,
) -> Tensor:
    if not (order := float(order)) > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be positive with shards, not {order}.")
    whole = [gradient for gradient in gradients if id(gradient) not in shards]
    norms = [torch.nn.utils.get_total_norm(whole, order, foreach=foreach)[None]]
    parts: dict[ProcessSet, list[Tensor]] = {}
    device = gradients[0].device
    for gradient in gradients:
        if id(gradient) in shards:
            parts.setdefault(shards[id(gradient)], []).append(_norm(gradient, order).to(device))
    for process_set, own in parts.items():
        norms.append(exchange.gather(torch.stack(own), process_set, "clip_grad_norm_")[0])
    joined = torch.cat([norm.to(device, torch.float64) for norm in norms])
    total: Tensor = torch.linalg.vector_norm(joined, order).to(wide(gradients[0].dtype))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"clip_grad_norm_: the gradients' norm of order {order} is {total.item()}, so they "
            "cannot be clipped. With error_if_nonfinite=False they are scaled by it anyway."
        )
    return total


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """PyTorch's function of this name, with the norm of the whole model, which it returns.

    It takes the arguments of `torch.nn.utils.clip_grad_norm_`. If `parameters` include shards, or
    their gradients are sharded, all ranks that share them must call this.

    Raises:
        ValueError: If there are shards, and `norm_type` is not positive.
        RuntimeError: With `error_if_nonfinite`, if the norm is infinite or NaN.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not (shards := _shards_of(parameters)):
        return clip_grad.clip_grad_norm_(
            parameters, max_norm, norm_type, error_if_nonfinite, foreach
        )
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    total = _total_norm(gradients, shards, norm_type, error_if_nonfinite, foreach)
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


def _total_norm_for_torch(
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    shards = _shards_of(parameter for layer in _layers for parameter in layer.parameters())
    if any(id(tensor) in shards for tensor in tensors):
        return _total_norm(tensors, shards, norm_type, error_if_nonfinite, foreach)
    return torch.nn.utils.get_total_norm(tensors, norm_type, error_if_nonfinite, foreach)


def watch(layer: nn.Module) -> None:
    """Have PyTorch's own clipping count this layer's shards, however it was imported."""
    _layers.add(layer)
    clip_grad._get_total_norm = _total_norm_for_torch  # type: ignore[assignment]
