"""What ranks do to test the JAX bridge, on the CPU or on a GPU."""

import numpy as np

from tests.support.keras_models import BATCH, assert_close, build, data, fit, values


def collectives_share_memory_with_jax(device):
    import jax
    import jax.numpy as jnp

    import horovod.keras as hvd
    from horovod._keras import versions

    rank, seen = hvd.rank(), []

    def note_device(x):
        def work(tensors):
            seen.append(tensors[0].device.type)
            return tensors

        return versions.default.bridge.call_on_device(work, [x])[0]

    def step(x):
        # Nothing but program order keeps these independent calls paired between the ranks.
        sums = [hvd.allreduce(x[:n] * 2, op=hvd.Sum) for n in (300_001, 0, 7, 1025)]
        return note_device(x), hvd.allreduce(x), hvd.broadcast(rank, 1), *sums

    for call in (step, jax.jit(step)):
        for dtype in (jnp.bfloat16, jnp.float32):
            x = jnp.full(300_001, rank + 1, dtype)
            same, mean, root, *sums = call(x)
            assert (x == rank + 1).all() and (same == x).all() and (mean == 1.5).all() and root == 1
            assert [len(total) for total in sums] == [300_001, 0, 7, 1025]
            assert all(total.dtype == dtype and (total == 6).all() for total in sums)
            assert mean.devices() == x.devices()
    assert seen == [device] * 4
    assert hvd.allgather(jnp.full(rank + 1, rank)).tolist() == [0, 1, 1]
    assert np.array_equal(hvd.reducescatter(jnp.arange(3.0) + rank), [[0.5, 1.5], [2.5]][rank])


def fit_equals_one_process(passes):
    import jax
    import keras

    import horovod.keras as hvd

    model, reference = build(hvd.rank()), build(0)
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05), **options), "mse")
    reference.compile(keras.optimizers.Adam(0.05), "mse")
    with jax.default_matmul_precision("highest"):
        fit(model, data(hvd.rank()), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        fit(reference, data(), 2 * BATCH * passes)
    assert_close(values(model), values(reference))
    return values(model)
