"""Ranks that have imported Keras. That takes seconds, so each setup's are kept for the session.

The tests' own process never imports it: a process can have only one back end.
"""

import os
import sys

import pytest

from tests.support.ranks import Pool
from tests.support.side_workers import SidePool

# For each setup outside the main environment: its side environment, back end and variables.
SIDES = {
    "keras2": ("keras2", "tensorflow", {}),
    "tf-keras": ("tf-keras", "tensorflow", {"TF_USE_LEGACY_KERAS": "1"}),
    "beside-tf-keras": ("tf-keras", "tensorflow", {}),
    "keras3": ("keras3", "tensorflow", {}),
    "keras3-torch": ("keras3", "torch", {}),
    "oldest-jax": ("jax", "jax", {}),
}

_pools = {}


def import_keras():
    """The Keras that a script of this rank's setup would use."""
    if "TF_USE_LEGACY_KERAS" in os.environ:
        import tf_keras as keras
    else:
        import keras
    return keras


def prepare(backend):
    if not {"keras", "tf_keras"} & set(sys.modules):
        os.environ.update(KERAS_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="")
        if backend == "tensorflow":
            import tensorflow as tf

            # The hardest case: a collective that blocks this thread blocks the whole graph.
            tf.config.threading.set_inter_op_parallelism_threads(1)
            tf.config.threading.set_intra_op_parallelism_threads(1)
        else:
            sys.modules["tensorflow"] = None  # Importing it is now an error.
    keras = import_keras()
    assert keras.backend.backend() == backend
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def keras_ranks(request):
    """`keras_ranks("jax", 2).run(work)`, for a back end of Keras 3 or one of `SIDES`."""
    used = set()

    def job(setup, layout=2, **settings):
        side, backend, variables = SIDES.get(setup, (None, setup, {}))
        if setup not in _pools:
            _pools[setup] = SidePool(side, **variables) if side else Pool()
            request.session.addfinalizer(_pools[setup].close)
        used.add(_pools[setup])
        job = _pools[setup].job(layout, **settings)
        job.run(prepare, backend)
        return job

    yield job
    for pool in used:
        pool.release()
