"""Runs one function of tensors eagerly, as a `tf.function`, or in a session."""

import pytest

# The installed TensorFlow, and 2.15.
EVERY_VERSION = pytest.mark.parametrize(
    "setup", ["tensorflow", pytest.param("keras2", marks=pytest.mark.long)]
)


def modules():
    import tensorflow as tf

    import horovod.tensorflow as hvd

    return tf, hvd


def compiled(function, mode):
    """In every mode, the result takes and returns eager tensors."""
    tf, _ = modules()
    if mode != "session":
        return function if mode == "eager" else tf.function(function, autograph=False)
    built = []

    def run(*tensors):
        if not built:
            with tf.Graph().as_default():
                inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in tensors]
                built.extend([inputs, function(*inputs), tf.compat.v1.Session()])
        inputs, outputs, session = built
        flat = tf.nest.flatten(outputs, expand_composites=True)
        values = session.run(flat, {i: x.numpy() for i, x in zip(inputs, tensors, strict=True)})
        return tf.nest.pack_sequence_as(outputs, [*map(tf.constant, values)], True)

    return run
