"""Collectives on JAX arrays, inside `jax.jit` or outside.

Roundel sees an array as a PyTorch tensor that shares its memory (DLPack), on the CPU or on a GPU.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from horovod._keras.bridge import Bridge, Work
from horovod._keras.failures import recording_errors
from roundel._adapter.runtime import start_allreduce

_TOKEN = jax.ShapeDtypeStruct((), jnp.int32)


def _forms(arrays: Sequence[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _in_place(work: Work, arrays: Sequence[Any]) -> list[Any]:
    """Have a compiled function run `work` on XLA's own buffers, which `work` may overwrite."""

    def callback(context: Any, outputs: list[Any], *_: Any) -> None:
        token, *tensors = map(torch.from_dlpack, outputs)
        stream = None
        if token.is_cuda:  # XLA's kernels come before and after ours on its own stream.
            stream = torch.cuda.ExternalStream(context.stream, token.device)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for tensor, result in zip(tensors, work(tensors), strict=True):
                if result is not tensor:
                    tensor.copy_(torch.as_tensor(result))

    # XLA runs independent callbacks in any order, and only `io_callback` can ask for program
    # order. So a token passes from one of those, through this callback, to another.
    inputs = [io_callback(lambda: np.int32(0), _TOKEN, ordered=True), *map(jnp.asarray, arrays)]
    token, *results = buffer_callback(
        recording_errors(callback),
        _forms(inputs),
        has_side_effect=True,
        input_output_aliases={i: i for i in range(len(inputs))},
    )(*inputs)
    io_callback(lambda _: None, None, token, ordered=True)
    return results


class JaxBridge(Bridge):
    def is_traced(self, tensors: Sequence[Any]) -> bool:
        # Under jit even an operation on constants gives a tracer, and the call must not be
        # made just once, while tracing, because its arguments happen to be constants.
        return any(isinstance(x, jax.core.Tracer) for x in (*tensors, jnp.add(0, 0)))

    def call_on_host(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        if not self.is_traced(tensors):
            self.wait_for_graphs()
            return [jnp.asarray(result) for result in work([np.asarray(x) for x in tensors])]
        forms = _forms(tensors)

        def callback(*values: Any) -> list[Any]:
            results = work([np.asarray(value) for value in values])
            return [np.asarray(x, form.dtype) for x, form in zip(results, forms, strict=True)]

        return list(io_callback(recording_errors(callback), forms, *tensors, ordered=True))

    def call_on_device(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        if self.is_traced(tensors):
            return _in_place(work, tensors)
        self.wait_for_graphs()
        own = [torch.from_dlpack(jnp.asarray(x)) for x in tensors]
        with torch.cuda.device_of(own[0]):
            results = [jnp.from_dlpack(result) for result in work(own)]
        if own[0].is_cuda:
            # Each framework reuses freed memory in the order of its own stream, which the other's
            # work is not on. So neither may use the other's memory after this call.
            results = jax.block_until_ready([result.copy() for result in results])
        return results

    def allreduce(self, tensors: Sequence[Any], **options: Any) -> list[Any]:
        options |= {"in_place": self.is_traced(tensors), "blocking": True}
        return self.call_on_device(lambda own: start_allreduce(own, **options).wait(), tensors)

    def allreduce_then(
        self, look: Callable[[Any], None], small: Any, tensors: Sequence[Any], **options: Any
    ) -> list[Any]:
        # `small` is made from the weights. Unless the results depend on it, XLA copies all the
        # weights in every step, so that it can still read them after their update.
        def work(own: list[Any]) -> list[Any]:
            start_allreduce(own[1:], in_place=True, blocking=True, **options).wait()
            look(own[0])
            return own

        return _in_place(work, [small, *tensors])[1:]

    def _branch(self, condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        return jax.lax.cond(condition, yes, no)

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
