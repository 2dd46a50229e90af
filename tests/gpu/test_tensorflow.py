"""The tests of TensorFlow's collectives, on GPU tensors. They need a TensorFlow with CUDA."""

import os
from importlib.util import find_spec

import pytest
import torch

from tests.gpu import layouts
from tests.horovod.tensorflow.modes import compiled, modules
from tests.horovod.tensorflow.test_collectives import (  # noqa: F401
    MODES,
    test_gradients,
    test_inputs_are_left_alone_whatever_their_dtype_and_shape,
    test_named_chains_in_any_order_cannot_starve_the_one_thread,
    test_results,
)
from tests.horovod.tensorflow.test_sessions import (  # noqa: F401
    test_a_monitored_session_equals_one_process,
)
from tests.support.ranks import Pool

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow"),
]


def use_gpu():
    """All ranks share the first GPU."""
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    tf, _ = modules()
    assert tf.config.list_logical_devices("GPU"), "Install tensorflow[and-cuda]."
    torch.cuda.set_device(0)


@pytest.fixture(scope="module")
def pool():
    pool = Pool()
    yield pool
    pool.close()


def start(pool, size):
    job = pool.job(size)
    job.run(use_gpu)
    return job


@pytest.fixture
def pair(pool):
    return start(pool, 2)


@pytest.fixture
def trio(pool):
    return start(pool, 3)


@MODES
def test_tensors_take_the_gpu_transport(pair, mode):
    def work():
        tf, hvd = modules()
        x = tf.fill([1_000_003], 1.0 + hvd.rank())
        total = compiled(lambda x: hvd.allreduce(x * x, op=hvd.Sum) + 1, mode)(x)
        assert total.numpy().min() == total.numpy().max() == 6
        return layouts.transport()

    assert pair.run(work) == ["CUDA IPC"] * 2
