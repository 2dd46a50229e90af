"""Every way of running problem.py ends with one process's weights, on every rank and device."""

import json
import shlex
import subprocess

import numpy as np
import pytest
import torch

import roundel
from tests.horovod.mxnet import problem, servers
from tests.horovod.mxnet.problem import BATCH, DECAY, DEVICES, KEYS, LR, MOMENTUM, STEPS, WORKERS
from tests.horovod.mxnet.support import PYTHON, environment, hvd, mx
from tests.support.hosts import require

pytestmark = pytest.mark.parametrize("dtype", problem.DTYPES)
TOLERANCE = {"float32": 1e-6, "float16": 2e-3}  # Two steps of a float16 between 1 and 2.


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=LR, momentum=MOMENTUM, weight_decay=DECAY)


def one_process(dtype):
    """Autograd on the joined batch, with no store; float16 has float32 master weights."""
    masters = [torch.tensor(value).float().requires_grad_() for value in problem.start(0, dtype)]
    optimizer = sgd(masters)
    for step in range(STEPS):
        batches = [problem.batch(step, w, d) for w in range(WORKERS) for d in range(DEVICES)]
        x, y = (torch.tensor(np.concatenate(part)) for part in zip(*batches, strict=True))
        weight, bias = (master.to(getattr(torch, dtype)).double() for master in masters)
        optimizer.zero_grad()
        ((x @ weight + bias - y).square().sum() / 2 / len(x)).backward()
        optimizer.step()
    return [master.detach().numpy().astype(dtype) for master in masters]


def check(results, dtype):
    """`results[worker][device]` are the weights."""
    copies = [weights for devices in results for weights in devices]
    assert len(copies) == WORKERS * DEVICES
    assert all(weights == copies[0] for weights in copies)
    pairs = zip(copies[0], one_process(dtype), strict=True)
    gap = max(np.abs(np.array(found) - expected).max() for found, expected in pairs)
    print(f"largest difference from one process: {gap:.1e}")
    assert gap <= TOLERANCE[dtype]


def train_in_torch(store, dtype, make_optimizer, samples):
    worker = roundel.rank()
    first = [torch.tensor(value) for value in problem.start(worker, dtype)]
    store.init(KEYS, first)
    store.set_optimizer(make_optimizer(), rescale_grad=1 / samples)
    weights = [[value.clone() for _ in range(DEVICES)] for value in first]
    store.pull(KEYS, weights)
    for step in range(STEPS):
        own = [
            problem.gradients(step, worker, d, [w[d].numpy() for w in weights])
            for d in range(DEVICES)
        ]
        for index, key in enumerate(KEYS):
            store.push(key, [torch.tensor(g[index]) for g in own], priority=-index)
        store.pull(KEYS, weights)
    return [[w[d].tolist() for w in weights] for d in range(DEVICES)]


def test_our_dist_sync_device(ranks, dtype):
    def work():
        store = roundel.kvstore.create("dist_sync_device", tree=True)
        samples = WORKERS * DEVICES * BATCH
        return train_in_torch(store, dtype, lambda: sgd(store.parameters()), samples)

    check(ranks("ab").run(work), dtype)


def test_our_device_store_with_a_distributed_optimizer(ranks, dtype):
    def work():
        store = roundel.kvstore.create("device")

        def optimizer():
            return roundel.DistributedOptimizer(sgd(store.parameters()))

        return train_in_torch(store, dtype, optimizer, DEVICES * BATCH)

    check(ranks("ab").run(work), dtype)


def test_mxnets_device_store_with_horovod_mxnet(mxnet_ranks, dtype):
    def work():
        first = [mx.nd.array(value, dtype=dtype) for value in problem.start(hvd.rank(), dtype)]
        hvd.broadcast_parameters(dict(zip(KEYS, first, strict=True)))
        store = mx.kv.create("device")
        store.set_optimizer(hvd.DistributedOptimizer(problem.mxnet_sgd(DEVICES * BATCH)))
        return problem.train_in_mxnet(store, hvd.rank(), first)

    check(mxnet_ranks(WORKERS).run(work), dtype)


def test_our_store_registered_with_mxnet(mxnet_ranks, dtype):
    def work():
        store = mx.kv.create("roundel_dist_sync_device")
        store.set_optimizer(problem.mxnet_sgd(WORKERS * DEVICES * BATCH))
        first = [mx.nd.array(value, dtype=dtype) for value in problem.start(store.rank, dtype)]
        return problem.train_in_mxnet(store, store.rank, first)

    check(mxnet_ranks(WORKERS).run(work), dtype)


@pytest.fixture(scope="module")
def from_the_parameter_server(tmp_path_factory):
    probe = subprocess.run([*servers.UNSHARE, "true"], capture_output=True, text=True)
    if probe.returncode:
        require(f"MXNet's servers need a network namespace: {probe.stderr.strip()}")
    folder = tmp_path_factory.mktemp("workers")
    worker = shlex.join(map(str, [PYTHON, problem.__file__, folder]))
    command = ["sh", "-c", f"{worker} & " * WORKERS + "wait"]
    subprocess.run(
        [PYTHON, servers.__file__, str(WORKERS), *command],
        env=environment(),
        timeout=200,
        check=True,
    )
    return [json.loads((folder / f"{worker}.json").read_text()) for worker in range(WORKERS)]


def test_mxnets_real_dist_sync_device(from_the_parameter_server, dtype):
    check([results[dtype] for results in from_the_parameter_server], dtype)
