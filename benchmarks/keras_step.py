"""What the reduction adds to a step of Keras's `fit`, beside a bare allreduce of the gradients.

On TensorFlow, `MultiWorkerMirroredStrategy` trains the same model in the same run, on one host.

    KERAS_BACKEND=jax roundel run -np 2 python benchmarks/keras_step.py
"""

import argparse
import functools
import json
import os
import socket
import statistics

import keras
import numpy as np
import torch

import horovod.keras as hvd
import roundel
from roundel._bench.timing import take_turns

BATCH = 32
BASELINES = {"fit, Roundel": "fit, no reduction", "loop, mirrored strategy": "loop, no reduction"}


def mirrored_strategy():
    """It must be made before TensorFlow runs anything."""
    import tensorflow as tf

    with socket.create_server(("127.0.0.1", 0)) as spare:
        workers = roundel.allgather_object(f"127.0.0.1:{spare.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def model_and_data(width, steps, wrap=lambda optimizer: optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, activation="relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile(wrap(keras.optimizers.SGD(0.001, momentum=0.9)), "mse")
    x = np.random.default_rng(hvd.rank()).normal(size=(steps * BATCH, width)).astype("float32")
    return model, x


def fitting(*arguments):
    model, x = model_and_data(*arguments)
    return functools.partial(model.fit, x, x, batch_size=BATCH, shuffle=False, verbose=0)


def looping(width, steps, strategy=None):
    """Keras 3's `fit` fails under the strategy, so this calls the model's step in a loop."""
    import tensorflow as tf

    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        model, x = model_and_data(width, steps)
        model.optimizer.build(model.trainable_variables)
    step = tf.function(lambda batch: strategy.run(model.train_step, [(batch, batch)]))
    batches = tf.split(x, steps)
    return lambda: [float(step(batch)["loss"]) for batch in batches]


def bare_allreduces(width, steps, device):
    gradients = torch.zeros(4 * (width + 1) * width, device=device)

    def run():
        for _ in range(steps):
            roundel.allreduce_(gradients)
        gradients[0].item()  # Waits for a GPU.

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[1024])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--device", default="cpu", help="of the bare allreduce")
    options = parser.parse_args()
    hvd.init()
    strategy = mirrored_strategy() if keras.backend.backend() == "tensorflow" else None
    for width in options.widths:
        contenders = {
            "bare allreduce": bare_allreduces(width, options.steps, options.device),
            "fit, no reduction": fitting(width, options.steps),
            "fit, Roundel": fitting(width, options.steps, hvd.DistributedOptimizer),
        }
        if strategy:
            contenders["loop, no reduction"] = looping(width, options.steps)
            contenders["loop, mirrored strategy"] = looping(width, options.steps, strategy)
        times = take_turns(contenders, turns=options.turns)
        if hvd.rank() == 0:
            report(width, {name: np.array(t) * 1e3 / options.steps for name, t in times.items()})


def report(width, milliseconds):
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, 4 x Dense({width})")
    bare = statistics.median(milliseconds["bare allreduce"])
    for name, turns in milliseconds.items():
        line = (
            f"  {name:28}{statistics.median(turns):7.2f} ms ({min(turns):.2f} to {max(turns):.2f})"
        )
        if name in BASELINES:
            added = statistics.median(turns - milliseconds[BASELINES[name]])
            line += f"  adds {added:.2f} ms, {added / bare:.1f} bare allreduces"
        print(line)


if __name__ == "__main__":
    main()
