"""A Keras training step with and without the reduction, and TensorFlow's allreduce.

KERAS_BACKEND=jax roundel run -np 2 python benchmarks/keras_step.py
"""

import functools

import keras
import numpy as np

import horovod.keras as hvd
from roundel._bench.timing import interleave


def step(width, wrap):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, activation="relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile(wrap(keras.optimizers.SGD(0.001, momentum=0.9)), "mse")
    batches = np.random.default_rng(hvd.rank()).normal(size=(20 * 32, width)).astype("float32")
    return functools.partial(model.fit, batches, batches, batch_size=32, verbose=0)


def allreduces(elements):
    import tensorflow as tf

    import horovod.tensorflow as hvd

    x = tf.ones(elements)
    calls = {
        "eager": hvd.allreduce,
        "graph": tf.function(hvd.allreduce),
        "graph, named": tf.function(lambda x: hvd.allreduce(x, name="x")),
        "graph of x + 1": tf.function(lambda x: x + 1),
    }
    return {name: functools.partial(call, x) for name, call in calls.items()}


def show(what, times, count=1):
    if hvd.rank() == 0:
        print(what, *(f"{name} {1e3 * t / count:.2f} ms" for name, t in times.items()), sep="  ")


def main():
    hvd.init()
    if keras.backend.backend() == "tensorflow":
        for elements in (2**10, 2**18, 2**22):
            show(f"allreduce {elements // 256} KB", interleave(allreduces(elements)))
    for width in (64, 1024):
        wraps = {"alone": lambda optimizer: optimizer, "distributed": hvd.DistributedOptimizer}
        contenders = {name: step(width, wrap) for name, wrap in wraps.items()}
        show(f"4 x Dense({width})", interleave(contenders, turns=7), 20)


if __name__ == "__main__":
    main()
