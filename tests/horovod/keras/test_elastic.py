"""Rolling back, and going on with other ranks."""

import itertools
import os
import signal
from unittest import mock

import numpy as np
import pytest

from roundel._collectives import start
from tests.support.forked import run_elastic
from tests.support.keras_models import (
    BATCH,
    STEPS,
    assert_close,
    assert_replicas,
    build,
    data,
    fit,
    values,
)
from tests.support.keras_workers import import_keras, prepare

KERAS_2 = [pytest.param(setup, marks=pytest.mark.long) for setup in ("keras2", "tf-keras")]
EVERY_KERAS = [
    "torch",
    *KERAS_2,
    *(
        pytest.param(setup, marks=pytest.mark.long)
        for setup in ("tensorflow", "jax", "keras3", "keras3-torch", "oldest-jax")
    ),
]


def train(after_batch=lambda state: None):
    """Three epochs, committed at their ends, and compared with one process that never failed."""
    import horovod.keras as hvd

    keras = import_keras()
    hvd.init()
    model, reference, sizes = build(hvd.rank()), build(0), []
    # Its slots do not start at zero.
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adagrad(0.1)), "mse")
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    callbacks = [
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=100),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_batch(state)),
    ]

    @hvd.elastic.run
    def loop(state):
        sizes.append(size := hvd.size())
        samples = [part[hvd.rank() :: size] for part in data()]
        fit(model, samples, 2 * BATCH // size, epochs=3 - state.epoch, callbacks=callbacks)

    loop(state)
    reference.compile(keras.optimizers.Adagrad(0.1), "mse")
    fit(reference, data(), 2 * BATCH, epochs=3)
    assert_close(values(model, model.optimizer), values(reference, reference.optimizer))
    assert (state.epoch, state.batch) == (3, 0)
    return sizes, values(model)


@pytest.mark.parametrize("backend", EVERY_KERAS)
def test_a_failure_inside_the_step_goes_back_to_the_last_commit(pair):
    def work():
        from horovod.common.exceptions import HorovodInternalError

        real, steps = start.allreduce, itertools.count()

        def failing(tensors, **options):
            if len(tensors) > 1 and next(steps) in (0, 1 + STEPS + 2):
                raise HorovodInternalError("The link went down.")
            return real(tensors, **options)

        with mock.patch.object(start, "allreduce", failing):
            return train()

    sizes, weights = zip(*pair.run(work), strict=True)
    assert sizes == ([2, 2, 2], [2, 2, 2])
    assert_replicas(weights)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_the_survivors_of_a_killed_rank_go_on(backend):
    def work():
        prepare(backend)
        import horovod.keras as hvd

        def after_batch(state):
            if (state.epoch, state.batch, hvd.rank(), hvd.size()) == (1, 2, 0, 3):
                os.kill(os.getpid(), signal.SIGKILL)

        return train(after_batch)

    results, _ = run_elastic(work, 3, min_ranks=2, cooldown_range=(600, 600))
    sizes, weights = zip(*results, strict=True)
    assert sizes == ([3, 2], [3, 2])
    assert_replicas(weights)


@pytest.mark.parametrize("backend", ["torch", *KERAS_2])
def test_a_subclass_of_a_callback_is_called_through_horovods_methods(pair):
    def work():
        import horovod.keras as hvd

        calls = []

        class Committer(hvd.elastic.CommitStateCallback):
            def on_batch_end(self, batch, logs=None):
                calls.append(batch)
                super().on_batch_end(batch, logs)

            def commit(self):
                calls.append("commit")
                super().commit()

        model = build(0)
        model.compile(hvd.DistributedOptimizer(import_keras().optimizers.SGD()), "mse")
        state = hvd.elastic.KerasState(model)
        fit(model, data(hvd.rank()), epochs=1, callbacks=[Committer(state, 3)])
        assert calls == [0, 1, 2, "commit", 3, "commit"]
        state.restore()
        assert not np.array_equal(values(model)[0], values(build(0))[0])

    pair.run(work)


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("tensorflow", "new"),
        *(
            pytest.param(setup, kind, marks=pytest.mark.long)
            for setup in ("keras2", "tf-keras")
            for kind in ("new", "legacy")
        ),
    ],
)
def test_the_optimizer_may_train_variables_outside_the_model(pair, kind):
    def work():
        import tensorflow as tf

        import horovod.tensorflow as hvd
        import roundel

        keras = import_keras()
        module = keras.optimizers.legacy if kind == "legacy" else keras.optimizers
        model, optimizer = build(0), module.Adagrad(0.1, initial_accumulator_value=0.25)
        variables = [tf.Variable([1.0, 2.0]), *model.trainable_variables]
        state = hvd.elastic.TensorFlowKerasState(model, optimizer)
        state.sync()

        def step():
            optimizer.apply_gradients([(tf.ones(v.shape), v) for v in variables])
            return values(model, optimizer)

        first = step()
        state.restore()  # To a time when there were no slots.
        assert_close(step(), first, 0)

        if hvd.rank() == 1:  # As a worker that has just arrived.
            state = hvd.elastic.TensorFlowKerasState(model, module.Adagrad(0.1))
        with pytest.raises(roundel.MismatchError, match="some of them outside the model"):
            state.sync()

    pair.run(work)


def test_a_state_of_tensorflow_variables(keras_ranks):
    def work():
        import tensorflow as tf

        import horovod.tensorflow as hvd
        from horovod.common.exceptions import HorovodInternalError

        weight = tf.Variable(10.0 * (1 + hvd.rank()))
        state = hvd.elastic.TensorFlowState([weight], steps=hvd.rank())
        real, seen = start.allreduce, []

        def failing(tensors, **options):
            if options["name"] in ("a", "b") and len(seen) == 3:
                raise HorovodInternalError("The link went down.")
            return real(tensors, **options)

        @tf.function
        def step():
            a, b = (hvd.grouped_allreduce([1.0, 1.0], op=hvd.Sum, name=name)[0] for name in "ab")
            weight.assign_add(a * b / tf.cast(hvd.size_op(), tf.float32))

        @hvd.elastic.run
        def loop(state):
            while state.steps < 3:
                seen.append((state.steps, float(weight)))
                step()
                state.steps += 1
                if state.steps == 1:
                    state.commit()

        with mock.patch.object(start, "allreduce", failing):
            loop(state)
        np.testing.assert_array_equal(seen, [(0, 10), (1, 12), (2, 14), (1, 12), (2, 14)])
        with pytest.raises(ValueError, match="needs `variables`"):
            hvd.elastic.TensorFlowState()
        state = hvd.elastic.TensorFlowKerasState(build(hvd.rank()), backend=None, epoch=4)
        state.sync()
        assert_close(values(state.model), values(build(0)), 0)

    keras_ranks("tensorflow").run(work)
