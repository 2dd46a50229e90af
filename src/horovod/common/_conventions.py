"""Horovod's conventions that hold in every framework."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from horovod.common.basics import Average, Compression, Sum
from roundel._adapter.runtime import Op, compress, op_name


def resolve_op(average: bool | None, op: Op | None) -> Op:
    """The reduction that a call asks for, through `op` or through the older `average`."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError(
            f"Both average={average!r:.80} and op={op!r:.80} were given. Pass only op."
        )
    return Average if average else Sum


def reducescatter_gradient_factor(options: Mapping[str, Any]) -> float:
    """The gradient of a sum or an average is the allgather of the results', times this."""
    ranks = options["process_set"].size() if op_name(options["op"]) == "sum" else 1
    return float(options["prescale"] * options["postscale"] * ranks)


def compressed(
    reduce: Callable[..., Sequence[Any]], tensors: Sequence[Any], compression: Any, **options: Any
) -> list[Any]:
    """Call `reduce` so that a user's compressor gets the framework's own tensors."""
    small, cast, restore = compress(tensors, compression)
    return restore(reduce(small, compression=cast, **options))


class Compressor:
    """A subclass has `compress(tensor) -> (tensor, ctx)` and `decompress(tensor, ctx)`."""


class NoneCompressor(Compressor):
    compress = staticmethod(Compression.none.compress)
    decompress = staticmethod(Compression.none.decompress)
