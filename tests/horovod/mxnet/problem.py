"""One small training run, for every kind of store. As a script, it is a worker of MXNet's servers.

Least squares with momentum and weight decay, on two workers of two devices. Each worker starts
from its own random weights, and each device has its own data.
"""

import json
import sys
from pathlib import Path

import numpy as np

WORKERS, DEVICES, BATCH, STEPS = 2, 2, 3, 12
LR, MOMENTUM, DECAY = 0.05, 0.9, 0.1
KEYS = ["weight", "bias"]
DTYPES = ["float32", "float16"]


def start(worker, dtype):
    random = np.random.RandomState(worker)
    return [random.randn(7, 5).astype(dtype), random.randn(5).astype(dtype)]


def batch(step, worker, device):
    random = np.random.RandomState([step, worker, device])
    return random.randn(BATCH, 7), random.randn(BATCH, 5)


def gradients(step, worker, device, weights):
    """Of half the squared error, summed over the batch."""
    (x, y), (weight, bias) = batch(step, worker, device), weights
    error = x @ weight + bias - y
    return [(x.T @ error).astype(weight.dtype), error.sum(0).astype(weight.dtype)]


def mxnet_sgd(samples):
    import mxnet as mx

    return mx.optimizer.SGD(
        learning_rate=LR,
        momentum=MOMENTUM,
        wd=DECAY,
        rescale_grad=1 / samples,
        multi_precision=True,
    )


def train_in_mxnet(store, worker, first, keys=KEYS):
    """Each device's final weights, as lists. `first` are MXNet arrays."""
    import mxnet as mx

    contexts = [mx.cpu(device) for device in range(DEVICES)]
    weights = [[value.copyto(context) for context in contexts] for value in first]
    store.init(keys, first)
    store.pull(keys, weights)
    for step in range(STEPS):
        own = [
            gradients(step, worker, d, [w[d].asnumpy() for w in weights]) for d in range(DEVICES)
        ]
        for index, key in enumerate(keys):
            parts = [
                mx.nd.array(g[index], c, g[index].dtype) for g, c in zip(own, contexts, strict=True)
            ]
            store.push(key, parts, priority=-index)
        for index, key in enumerate(keys):
            store.pull(key, weights[index], priority=-index)
    return [[w[d].asnumpy().tolist() for w in weights] for d in range(DEVICES)]


def main():
    import mxnet as mx

    store, results = mx.kv.create("dist_sync_device"), {}
    store.set_optimizer(mxnet_sgd(WORKERS * DEVICES * BATCH))
    for dtype in DTYPES:
        first = [mx.nd.array(value, dtype=dtype) for value in start(store.rank, dtype)]
        results[dtype] = train_in_mxnet(store, store.rank, first, [f"{k} {dtype}" for k in KEYS])
    Path(sys.argv[1], f"{store.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
