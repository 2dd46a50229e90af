"""JAX's arrays reach the GPU transports without a copy to the host."""

import os
from importlib.util import find_spec

import pytest
import torch

from tests.gpu.layouts import delay
from tests.support import jax_cases
from tests.support.keras_models import assert_replicas

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not all(map(find_spec, ["jax", "keras"])), reason="needs JAX and Keras"),
]


def start_jax():
    os.environ.update(KERAS_BACKEND="jax", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax

    jax.config.update("jax_cuda_visible_devices", str(torch.cuda.current_device()))
    assert jax.default_backend() == "gpu"


def reuse_the_memory_of_arguments_at_once():
    import jax.numpy as jnp

    import horovod.keras as hvd

    for step in range(5):
        delay(0.05)  # The collective reads its argument only after this.
        total = hvd.allreduce(jnp.full(100_003, step + hvd.rank() / 2), op=hvd.Sum)
        others = [jnp.full(100_003, -1.0) for _ in range(8)]
        assert (total == 2 * step + 0.5).all() and all((x == -1).all() for x in others)


@pytest.mark.parametrize("layout", ["ipc2", "nccl2"])
def test_collectives_and_fit(fresh, layout):
    job = fresh(layout)
    job.run(start_jax)
    job.run(jax_cases.collectives_share_memory_with_jax, "cuda")
    job.run(reuse_the_memory_of_arguments_at_once)
    for passes in (1, 2):
        assert_replicas(job.run(jax_cases.fit_equals_one_process, passes))
