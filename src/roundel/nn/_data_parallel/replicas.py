"""Shallow copies of a module, whose weights lead back to the original's in autograd."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import comm

from roundel.nn._transfer import add_up, move, trusted


def replicate(module: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    """A replica on each device. The module is on the first, whose replica shares its buffers.

    Unlike those of `torch.nn.parallel.replicate`, these may be on the CPU or share a device, and
    `parameters()` works in them.
    """
    home, buffers = devices[0], list(module.buffers())
    tensors = [*module.parameters(), *buffers]
    copies = iter(_copies(tensors, home, [device for device in devices if device != home]))
    replicas = []
    for index, device in enumerate(devices):
        own = dict(zip(map(id, tensors), tensors if device == home else next(copies), strict=True))
        if index and device == home:
            own |= {id(buffer): buffer.clone() for buffer in buffers}
        replicas.append(_replica(module, own, {}))
    return replicas


def _replica(module: Any, tensors: dict[int, Tensor], made: dict[int, nn.Module]) -> nn.Module:
    # What torch.compile made is bound to the original's weights, so replicas run without it.
    module = getattr(module, "_orig_mod", module)
    if id(module) in made:
        return made[id(module)]
    replica: Any = module._replicate_for_data_parallel()
    made[id(module)] = replica
    for name, child in module._modules.items():
        setattr(replica, name, None if child is None else _replica(child, tensors, made))
    if isinstance(module, torch.jit.ScriptModule):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            setattr(replica, name, tensors.get(id(tensor)))
    else:
        replica._parameters = {name: tensors.get(id(p)) for name, p in module._parameters.items()}
        replica._buffers = {name: tensors.get(id(b)) for name, b in module._buffers.items()}
        vars(replica).pop("_compiled_call_impl", None)
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(replica)[name] = MethodType(value.__func__, replica)
    return made[id(module)]


def _copies(
    tensors: Sequence[Tensor], home: torch.device, others: Sequence[torch.device]
) -> list[list[Tensor]]:
    """For each of `others`, a copy of every tensor."""
    devices = [home, *others]
    distinct_gpus = len({device for device in devices if device.type == "cuda"}) == len(devices)
    packed: dict[int, Sequence[Tensor]] = {}
    if others and distinct_gpus and trusted(devices):
        plain = [t for t in tensors if t.layout == torch.strided and not t.is_complex()]
        if plain := [t for t in plain if t.is_contiguous() and t.numel()]:
            flat = Broadcast.apply(devices, *plain)
            packed = {id(tensor): flat[i :: len(plain)] for i, tensor in enumerate(plain)}
    return [
        [packed[id(t)][i] if id(t) in packed else move(t, device) for t in tensors]
        for i, device in enumerate(others)
    ]


class Broadcast(torch.autograd.Function):
    """Copies tensors from the first GPU to the others, in a few large transfers.

    The outputs are the second GPU's copies, then the third's. A tensor that no replica uses gets
    no gradient, where PyTorch's own broadcast would give it zeros.
    """

    @staticmethod
    def forward(ctx: Any, devices: Sequence[torch.device], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.devices, ctx.count = devices, len(tensors)
        ctx.set_materialize_grads(False)
        copies = [copy for row in comm.broadcast_coalesced(tensors, devices)[1:] for copy in row]
        wanted = ctx.needs_input_grad[1:] * (len(devices) - 1)
        ctx.mark_non_differentiable(*(c for c, w in zip(copies, wanted, strict=True) if not w))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        home, count = ctx.devices[0], ctx.count
        columns = [[g for g in incoming[i::count] if g is not None] for i in range(count)]
        # Gradients travel together if they have one dtype and every GPU has them, dense.
        by_dtype: dict[torch.dtype, list[int]] = {}
        totals: dict[int, Tensor] = {}
        for i, column in enumerate(columns):
            if sum(g.layout == torch.strided for g in column) == len(ctx.devices) - 1:
                by_dtype.setdefault(column[0].dtype, []).append(i)
            elif column:
                totals[i] = add_up(column, home)
        for indices in by_dtype.values():
            rows = list(zip(*(columns[i] for i in indices), strict=True))
            flat = add_up((torch.cat([g.reshape(-1) for g in row]) for row in rows), home)
            parts = flat.split([g.numel() for g in rows[0]])
            totals |= {i: p.view(g.shape) for i, p, g in zip(indices, parts, rows[0], strict=True)}
        return None, *map(totals.get, range(count))
