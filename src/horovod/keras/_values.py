"""Collectives on tensors, arrays and numbers. The results are tensors of Keras's back end."""

import importlib
from typing import Any

import keras
import numpy as np

import roundel
from horovod._keras.backend import bridge
from horovod.common._conventions import compressed, resolve_op
from horovod.common.basics import Average, Compression
from roundel._adapter import Op


def _native() -> Any:
    """The back end's own module, whose collectives have gradients. JAX has none."""
    name = keras.backend.backend()
    return None if name == "jax" else importlib.import_module(f"horovod.{name}")


def _array(value: Any, what: str) -> Any:
    if bridge().is_traced([value]):
        raise TypeError(
            f"{what} cannot run inside jax.jit, which fixes the shape of its result beforehand. "
            "Call it outside, or compile the model with jit_compile=False."
        )
    bridge().wait_for_graphs()
    return np.asarray(keras.ops.convert_to_tensor(value))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Op | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The mean of `value` over all ranks, or what `op` makes of them."""
    op, tensor = resolve_op(average, op), keras.ops.convert_to_tensor(value)
    if native := _native():
        factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
        return native.allreduce(tensor, name=name, op=op, compression=compression, **factors)
    options = {"name": name, "op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    return compressed(bridge().allreduce, [tensor], compression, **options)[0]


def allgather(value: Any, name: str | None = None) -> Any:
    """Every rank's `value`, joined along axis 0 in rank order."""
    if native := _native():
        return native.allgather(keras.ops.convert_to_tensor(value), name=name)
    return keras.ops.convert_to_tensor(roundel.allgather(_array(value, "allgather"), name=name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The root's `value`."""
    tensor = keras.ops.convert_to_tensor(value)
    if native := _native():
        return native.broadcast(tensor, root_rank, name=name)
    return bridge().broadcast([tensor], root_rank, name=name)[0]


def reducescatter(value: Any, name: str | None = None, op: Op = Average) -> Any:
    """This rank's rows of what `allreduce` would give."""
    if native := _native():
        return native.reducescatter(keras.ops.convert_to_tensor(value), name=name, op=op)
    result = roundel.reducescatter(_array(value, "reducescatter"), name=name, op=op)
    return keras.ops.convert_to_tensor(result)
