"""Batch normalization over the batches of all ranks."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from horovod._keras import versions
from horovod.common.basics import Sum
from horovod.tensorflow import _collectives
from horovod.tensorflow._graph import no_autograph

__all__ = ["SyncBatchNormalization"]

keras = versions.default.keras
_Plain: Any = keras.layers.BatchNormalization


@no_autograph
def _joined_moments(inputs: Any, axes: Sequence[int], mask: Any) -> tuple[Any, Any]:
    """The mean and the variance of all ranks' inputs, which keep the axes with length 1."""
    # In float64, one round is enough: the mean's square can be taken from the mean square.
    values = tf.cast(inputs, tf.float64)
    weights = tf.ones_like(values)
    if mask is not None:
        weights *= tf.cast(mask, tf.float64)[..., None]
        values = tf.where(weights > 0, values, tf.zeros_like(values))
    sums = [tf.reduce_sum(x, axes, keepdims=True) for x in (weights, values, values * values)]
    (totals,) = _collectives.allreduce(
        [tf.stack(sums)], op=Sum, context={"the call": "SyncBatchNormalization"}
    )
    count, total, squares = tf.unstack(totals)
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.nn.relu(tf.math.divide_no_nan(squares, count) - mean * mean)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


class _ForKeras2(_Plain):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(fused=False, **kwargs)  # The fused kernel finds the moments itself.

    def _moments(self, inputs: Any, axes: Any, keep_dims: bool, mask: Any = None) -> Any:
        # A SavedModel cannot hold a collective. Keras loads the layer from its class anyway.
        if in_save_context():
            return super()._moments(inputs, axes, keep_dims, mask)
        return [
            x if keep_dims else tf.squeeze(x, axes) for x in _joined_moments(inputs, axes, mask)
        ]


class _ForKeras3(_Plain):
    def _moments(self, inputs: Any, mask: Any) -> Any:
        return [tf.reshape(x, [-1]) for x in _joined_moments(inputs, self._reduction_axes, mask)]


class _ForEarlyKeras3(_ForKeras3):
    """The first releases of Keras 3.0 have no `_moments` to override."""

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if not (training and self.trainable):
            return super().call(inputs, training, mask)
        values = tf.cast(inputs, self.variable_dtype)
        moments = self._moments(values, mask)
        for moving, value in zip((self.moving_mean, self.moving_variance), moments, strict=True):
            moving.assign(
                tf.cast(moving, value.dtype) * self.momentum + value * (1 - self.momentum)
            )
        beta = tf.cast(self.beta, values.dtype) if self.center else None
        gamma = tf.cast(self.gamma, values.dtype) if self.scale else None
        outputs = keras.ops.batch_normalization(
            values, *moments, self.axis, beta, gamma, self.epsilon
        )
        return tf.cast(outputs, inputs.dtype)


_Base: Any = _ForKeras3 if hasattr(_Plain, "_moments") else _ForEarlyKeras3
if keras.__version__.startswith("2."):
    _Base = _ForKeras2


@keras.saving.register_keras_serializable(package="horovod")
class SyncBatchNormalization(_Base):
    """Keras's `BatchNormalization`, with the statistics of all ranks' batches together.

    In training, every rank must call it. Batches may differ in size, and may have masks. Inference
    does not communicate.

    Args:
        fused: Must be false.
        **kwargs: Those of `BatchNormalization`.

    Raises:
        ValueError: If `fused` is true, or Keras does not run on TensorFlow.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization has no fused form. Leave fused out.")
        if (backend := keras.backend.backend()) != "tensorflow":
            raise ValueError(f'SyncBatchNormalization needs TensorFlow; Keras runs on "{backend}".')
        super().__init__(**kwargs)
        self.supports_jit = False
