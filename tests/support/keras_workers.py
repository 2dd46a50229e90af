"""Ranks that have imported Keras. That takes seconds, so each back end's are kept for the session.

The tests' own process never imports it: a process can have only one back end.
"""

import os
import sys

import pytest

from tests.support.ranks import Pool

_pools = {}


def prepare(backend):
    if "keras" not in sys.modules:
        os.environ.update(KERAS_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="")
        if backend == "tensorflow":
            import tensorflow as tf

            # The hardest case: a collective that blocks this thread blocks the whole graph.
            tf.config.threading.set_inter_op_parallelism_threads(1)
            tf.config.threading.set_intra_op_parallelism_threads(1)
        else:
            sys.modules["tensorflow"] = None  # Importing it is now an error.
    import keras

    assert keras.backend.backend() == backend
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def keras_ranks(request):
    """`keras_ranks("jax", 2).run(work)`."""
    used = set()

    def job(backend, layout=2, **settings):
        if backend not in _pools:
            _pools[backend] = Pool()
            request.session.addfinalizer(_pools[backend].close)
        used.add(_pools[backend])
        job = _pools[backend].job(layout, **settings)
        job.run(prepare, backend)
        return job

    yield job
    for pool in used:
        pool.release()
