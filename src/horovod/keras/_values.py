"""Collectives on tensors, arrays and numbers. The results are tensors of Keras's back end."""

import importlib
from collections.abc import Callable
from typing import Any

import roundel
from horovod._keras.versions import default as version
from horovod.common._conventions import compressed, resolve_op
from horovod.common.basics import Average, Compression
from roundel._adapter.runtime import Op


def _native() -> Any:
    """The back end's own module, whose collectives have gradients. JAX has none."""
    name = version.keras.backend.backend()
    return None if name == "jax" else importlib.import_module(f"horovod.{name}")


def _outside_jit(collective: Callable[..., Any], value: Any, **options: Any) -> Any:
    tensor = version.to_tensor(value)
    if version.bridge.is_traced([tensor]):
        raise TypeError(
            f"{collective.__name__} cannot run inside jax.jit, which fixes the shape of its result "
            "beforehand. Call it outside, or compile the model with jit_compile=False."
        )
    return version.bridge.call_on_device(lambda own: [collective(own[0], **options)], [tensor])[0]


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
    op, tensor = resolve_op(average, op), version.to_tensor(value)
    if native := _native():
        factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
        return version.evaluated(
            native.allreduce(tensor, name=name, op=op, compression=compression, **factors)
        )
    options = {"name": name, "op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    return compressed(version.bridge.allreduce, [tensor], compression, **options)[0]


def allgather(value: Any, name: str | None = None) -> Any:
    """Every rank's `value`, joined along axis 0 in rank order."""
    if native := _native():
        return version.evaluated(native.allgather(version.to_tensor(value), name=name))
    return _outside_jit(roundel.allgather, value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The root's `value`."""
    tensor = version.to_tensor(value)
    if native := _native():
        return version.evaluated(native.broadcast(tensor, root_rank, name=name))
    return version.bridge.broadcast([tensor], root_rank, name=name)[0]


def reducescatter(value: Any, name: str | None = None, op: Op = Average) -> Any:
    """This rank's rows of what `allreduce` would give."""
    if native := _native():
        return version.evaluated(native.reducescatter(version.to_tensor(value), name=name, op=op))
    return _outside_jit(roundel.reducescatter, value, name=name, op=op)
