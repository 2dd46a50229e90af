"""The bridge to the back end that Keras has chosen."""

import functools

import keras

from horovod._keras.bridge import Bridge


@functools.cache
def bridge() -> Bridge:
    name = keras.backend.backend()
    if name == "tensorflow":
        from horovod.tensorflow._bridge import TensorFlowBridge

        return TensorFlowBridge()
    if name == "jax":
        from horovod._keras.jax_bridge import JaxBridge

        return JaxBridge()
    if name == "torch":
        return Bridge()
    raise RuntimeError(
        f'Keras cannot train on "{name}". Set KERAS_BACKEND to tensorflow, jax or torch.'
    )
