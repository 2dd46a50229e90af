"""Splits a call's arguments into one part for each replica, and joins the replicas' outputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from roundel.nn import _nested
from roundel.nn._transfer import move

Call = tuple[tuple[Any, ...], dict[str, Any]]


def scatter(
    args: tuple[Any, ...], kwargs: dict[str, Any], devices: Sequence[torch.device], dim: int
) -> list[Call]:
    """A call for each of the first devices: as many as the batch has parts for."""
    chunks: dict[int, Sequence[Tensor]] = {}
    described: dict[int, str] = {}  # One example for each number of chunks.
    if len(devices) > 1:
        if any(isinstance(value, PackedSequence) for value in (*args, *kwargs.values())):
            raise TypeError(
                "DataParallel cannot split a PackedSequence. Pass the padded batch and its "
                "lengths, and pack them in forward()."
            )
        for path, tensor in (*_nested.tensors(args, "args"), *_nested.tensors(kwargs, "kwargs")):
            if not tensor.dim():
                continue
            if not -tensor.dim() <= dim < tensor.dim():
                raise ValueError(
                    f"DataParallel splits axis {dim}, but {path} has shape {tuple(tensor.shape)}."
                )
            chunks[id(tensor)] = split = tensor.chunk(len(devices) if tensor.size(dim) else 1, dim)
            described.setdefault(len(split), f"{path}, of shape {tuple(tensor.shape)}")
    if len(described) > 1:
        rows = "\n".join(f"  {what}: {count}" for count, what in described.items())
        raise ValueError(
            f"DataParallel: the inputs split into different numbers of parts along axis {dim}.\n"
            f"{rows}\nExpand a tensor that all samples share to the batch's size, or keep it in "
            "the module as a buffer."
        )

    def call(index: int) -> Call:
        def own(tensor: Tensor) -> Tensor:
            part = move(
                chunks[id(tensor)][index] if id(tensor) in chunks else tensor, devices[index]
            )
            # Chunks are views of one tensor, so one replica's write in place would spoil the
            # others' graphs.
            shared = len(devices) > 1 and part.device == tensor.device
            return part.clone() if shared else part

        return _nested.replace(args, own, "args", True), _nested.replace(
            kwargs, own, "kwargs", True
        )

    return [call(i) for i in range(next(iter(described), len(devices) if args or kwargs else 1))]


def gather(
    outputs: Sequence[Any], device: torch.device, dim: int, path: str = "output", depth: int = 0
) -> Any:
    """Join tensors along `dim`, and stack scalars. Anything else must be equal everywhere."""
    first = outputs[0]
    if all(isinstance(output, Tensor) for output in outputs):
        if all(not output.dim() for output in outputs):
            return torch.stack([move(output, device) for output in outputs])
        if len({_without(output.shape, dim) for output in outputs}) > 1 or not (
            -first.dim() <= dim < first.dim()
        ):
            shapes = [str(tuple(output.shape)) for output in outputs]
            advice = "Give the other axes one size in every replica, by padding if need be."
            raise _unjoinable(f"{path} along axis {dim}", shapes, advice)
        return torch.cat([move(output, device) for output in outputs], dim)
    parts = [_nested.parts(output) for output in outputs]
    if all(type(o) is type(first) for o in outputs):
        if parts[0] and all(part.keys() == parts[0].keys() for part in parts):
            joined = {}
            for key in parts[0]:
                inner = _nested.deeper(path, first, key, depth)
                joined[key] = gather([part[key] for part in parts], device, dim, inner, depth + 1)
            return _nested.rebuild(first, joined)
        if not any(parts) and all(o is first or (o == first) is True for o in outputs[1:]):
            return first
    shown = [
        f"{type(output).__name__} with {list(part)!r:.80}" if part else f"{output!r:.80}"
        for output, part in zip(outputs, parts, strict=True)
    ]
    raise _unjoinable(path, shown, "Return tensors, in the same structure from every replica.")


def _without(shape: torch.Size, dim: int) -> tuple[int | None, ...]:
    return tuple(None if dim in (i, i - len(shape)) else n for i, n in enumerate(shape))


def _unjoinable(what: str, values: Sequence[str], advice: str) -> ValueError:
    rows = "\n".join(f"  replica {index}: {value}" for index, value in enumerate(values))
    return ValueError(f"DataParallel cannot join {what}.\n{rows}\n{advice}")
