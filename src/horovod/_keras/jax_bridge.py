"""Collectives on JAX arrays, inside `jax.jit` or outside."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from horovod._keras.bridge import Bridge, Work
from horovod._keras.failures import recording_errors


class JaxBridge(Bridge):
    def is_traced(self, tensors: Sequence[Any]) -> bool:
        # Under jit even an operation on constants gives a tracer, and the call must not be
        # made just once, while tracing, because its arguments happen to be constants.
        return any(isinstance(x, jax.core.Tracer) for x in (*tensors, jnp.add(0, 0)))

    def call_on_host(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        if not self.is_traced(tensors):
            self.wait_for_graphs()
            return [jnp.asarray(result) for result in work([np.asarray(x) for x in tensors])]
        forms = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tensors]

        def callback(*values: Any) -> list[Any]:
            results = work([np.asarray(value) for value in values])
            return [np.asarray(x, form.dtype) for x, form in zip(results, forms, strict=True)]

        return list(io_callback(recording_errors(callback), forms, *tensors, ordered=True))

    def divide(self, tensor: Any, number: Any) -> Any:
        return tensor / number.astype(tensor.dtype)

    def value_of(self, variable: Any) -> Any:
        return variable.value

    def sample(self, tensors: Sequence[Any], strides: Sequence[int]) -> Any:
        pairs = zip(tensors, strides, strict=True)
        return jnp.concatenate([x.ravel()[::stride] for x, stride in pairs], dtype=jnp.float32)

    def zeros_like(self, variable: Any) -> Any:
        return jnp.zeros(variable.shape, variable.dtype)

    def dense(self, tensor: Any) -> Any:
        return tensor.todense() if hasattr(tensor, "todense") else tensor

    def wait_for_graphs(self) -> None:
        jax.effects_barrier()

    def recover(self) -> None:
        # Each ordered callback takes a token from the one before, and with it that one's error.
        # JAX has no public way to drop the token.
        from jax._src.dispatch import runtime_tokens

        with contextlib.suppress(Exception):
            self.wait_for_graphs()
        runtime_tokens.clear()
