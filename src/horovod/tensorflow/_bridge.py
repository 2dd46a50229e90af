"""TensorFlow's side of the code that it shares with Keras."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import torch

from horovod._keras.bridge import Bridge, Work
from horovod.tensorflow import _collectives
from horovod.tensorflow._graph import call, call_on_host, for_session, no_autograph, unique_name
from roundel._adapter.runtime import op_name


class TensorFlowBridge(Bridge):
    def is_traced(self, tensors: Sequence[Any]) -> bool:
        return not tf.executing_eagerly()

    def unconverted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return no_autograph(function)

    def call_on_host(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
        return call_on_host(work, tensors, [*map(_collectives.like, tensors)])

    def call_on_device(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        def start(values: list[Any], _: list[Any]) -> Any:
            return None, lambda: ([*map(torch.as_tensor, work(values))], ())

        tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
        return call(start, tensors, results=[*map(_collectives.like, tensors)])

    def _branch(self, condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """The `cond` of TensorFlow 1 can give neither None nor nothing, so those are left out."""
        layouts = []

        def only_values(branch: Callable[[], Any]) -> list[Any]:
            layouts.append(branch())
            return [True, *(x for x in tf.nest.flatten(layouts[-1]) if x is not None)]

        values = iter(tf.cond(condition, lambda: only_values(yes), lambda: only_values(no))[1:])
        return tf.nest.map_structure(lambda x: x if x is None else next(values), layouts[0])

    def after(self, earlier: Sequence[Any], tensors: list[Any]) -> list[Any]:
        if not for_session():
            return tensors
        with tf.control_dependencies(earlier):
            return [tf.identity(tensor) for tensor in tensors]

    def unique_name(self, name: str) -> str:
        return unique_name(name)

    def allreduce(self, tensors: Sequence[Any], **options: Any) -> list[Any]:
        return _collectives.allreduce(tensors, **options)

    def broadcast(self, tensors: Sequence[Any], root: int, **options: Any) -> list[Any]:
        return _collectives.broadcast([*map(tf.convert_to_tensor, tensors)], root, **options)

    def divide(self, tensor: Any, number: Any) -> Any:
        if self.is_sparse(tensor):
            values = self.divide(tensor.values, number)
            return tf.IndexedSlices(values, tensor.indices, tensor.dense_shape)
        if tensor.dtype.is_integer:  # As tf.truediv does, but `number` need not fit the dtype.
            tensor = tf.cast(tensor, tf.float32 if tensor.dtype.size <= 2 else tf.float64)
        return tensor / tf.cast(number, tensor.dtype)

    def value_of(self, variable: Any) -> Any:
        return tf.convert_to_tensor(variable)

    def sample(self, tensors: Sequence[Any], strides: Sequence[int]) -> Any:
        pairs = zip(tensors, strides, strict=True)
        parts = [tf.cast(tf.reshape(x, [-1])[::stride], tf.float32) for x, stride in pairs]
        return tf.stop_gradient(tf.concat(parts, 0))

    def zeros_like(self, variable: Any) -> Any:
        return tf.zeros_like(variable)

    def identity(self, variable: Any) -> Any:
        is_keras = not tf.is_tensor(variable) or hasattr(variable, "path")
        return id(variable.value if is_keras else variable)

    def is_sparse(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.IndexedSlices)

    def dense(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)

    def sparse_allreduce(self, tensor: Any, **options: Any) -> Any:
        word = op_name(options.pop("op"))
        if word not in ("sum", "average"):
            raise NotImplementedError(
                f"allreduce: IndexedSlices can be summed or averaged, but have no {word}. "
                "Make them dense with tf.convert_to_tensor()."
            )
        values, indices = _collectives.allgather([tensor.values, tensor.indices], **options)
        if word == "average":
            values = self.divide(values, self.read_when_run(options["process_set"].size))
        return tf.IndexedSlices(values, indices, tensor.dense_shape)
