"""Batch normalization over the batches of all ranks."""

from typing import Any

import keras
import tensorflow as tf

from horovod.common.basics import Sum
from horovod.tensorflow import _collectives

__all__ = ["SyncBatchNormalization"]


@keras.saving.register_keras_serializable(package="horovod")
class SyncBatchNormalization(keras.layers.BatchNormalization):
    """In training, every rank must call it, and its statistics are those of the joined batch.

    Batches may differ in size. Inference does not communicate.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization has no fused form. Leave fused out.")
        if (backend := keras.backend.backend()) != "tensorflow":
            raise ValueError(f'SyncBatchNormalization needs TensorFlow; Keras runs on "{backend}".')
        super().__init__(**kwargs)
        self.supports_jit = False

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        # In float64, one round is enough: the mean's square can be taken from the mean square.
        values = tf.cast(inputs, tf.float64)
        weights = tf.ones_like(values)
        if mask is not None:
            weights *= tf.cast(mask, tf.float64)[..., None]
            values = tf.where(weights > 0, values, tf.zeros_like(values))
        sums = [tf.reduce_sum(x, self._reduction_axes) for x in (weights, values, values * values)]
        (totals,) = _collectives.allreduce(
            [tf.stack(sums)], op=Sum, context={"the call": "SyncBatchNormalization"}
        )
        count, total, squares = tf.unstack(totals)
        mean = tf.math.divide_no_nan(total, count)
        variance = tf.nn.relu(tf.math.divide_no_nan(squares, count) - mean * mean)
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
