"""Keras 2 against one process, with both its kinds of optimizer.

The quick suite has TensorFlow 2.15, and the long one `tf_keras` too.
"""

import numpy as np
import pytest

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
from tests.support.keras_workers import import_keras

long = pytest.mark.long


@pytest.fixture(params=["keras2", pytest.param("tf-keras", marks=long)])
def backend(request):
    return request.param


@pytest.fixture(params=["new", "legacy"])
def kind(request):
    return request.param


def optimizers(kind):
    module = import_keras().optimizers
    return module.legacy if kind == "legacy" else module


def test_an_old_script_equals_one_process(pair, kind, tmp_path):
    """It warms up, accumulates, saves on one rank, and resumes from there."""

    def work():
        import horovod.tensorflow.keras as hvd

        def sgd():
            return optimizers(kind).SGD(0.1, momentum=0.5, global_clipnorm=0.3)

        model, reference, path = build(hvd.rank()), build(0), str(tmp_path / "best.h5")
        passes = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
        model.compile(hvd.DistributedOptimizer(sgd(), **passes), "mse")
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
        ]
        saver = [hvd.callbacks.BestModelCheckpoint("loss", filepath=path)] * (hvd.rank() == 0)
        history = fit(model, data(hvd.rank()), epochs=1, callbacks=callbacks + saver)
        reference.compile(sgd(), "mse")
        assert_close(history["loss"], fit(reference, data(), 4 * BATCH, epochs=1)["loss"])
        assert_close(values(model), values(reference))
        assert int(model.optimizer.iterations) == STEPS

        if hvd.rank() == 0:
            model = hvd.load_model(path)
        else:
            model = build(5)
            model.compile(hvd.DistributedOptimizer(sgd()), "mse")
            model.optimizer.learning_rate = 9.0
        fit(model, data(hvd.rank()), epochs=1, callbacks=callbacks)
        fit(reference, data(), 2 * BATCH, epochs=1)
        assert_close(values(model), values(reference))
        return values(model)

    assert_replicas(pair.run(work))


@long
@pytest.mark.parametrize("wrapped_by", ["compile", "the user", "the user, outside"])
@pytest.mark.parametrize("passes", [1, 2])
def test_an_overflow_on_one_rank_skips_the_step_on_all(pair, kind, wrapped_by, passes):
    def work():
        import horovod.tensorflow.keras as hvd

        keras = import_keras()
        keras.mixed_precision.set_global_policy("mixed_float16")

        def train(rank, batch, wrap):
            x, y = (part / 8 for part in data())
            y[2 * BATCH + 1] = 3e4  # In rank 1's second batch.
            optimizer, model = optimizers(kind).SGD(0.05, momentum=0.5), build(0)
            if wrapped_by == "the user":
                optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
            optimizer = wrap(optimizer)
            if wrapped_by == "the user, outside":
                optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
            model.compile(optimizer, "mse")
            fit(model, (x, y) if rank is None else (x[rank::2], y[rank::2]), batch, epochs=1)
            assert float(model.optimizer.loss_scale) == 2**14
            return values(model)

        options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
        weights = train(hvd.rank(), BATCH, lambda o: hvd.DistributedOptimizer(o, **options))
        assert_close(weights, train(None, 2 * BATCH * passes, lambda o: o), 1e-3)
        return weights

    assert_replicas(pair.run(work))


@long
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("through", ["minimize", "compute", "apply", "tape"])
def test_every_way_to_step_reduces_sparse_and_dense_gradients_once(pair, kind, mode, through):
    def work():
        import tensorflow as tf

        import horovod.tensorflow as hvd

        def train(rows, distributed):
            random = np.random.default_rng(0)
            variables = [tf.Variable(random.normal(size=s), dtype="float32") for s in ((11, 3), 3)]
            optimizer = optimizers(kind).SGD(0.02)
            if distributed:
                optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)

            def step(ids):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((tf.gather(variables[0], ids) * variables[1] - 1) ** 2)
                if through == "minimize":
                    optimizer.minimize(loss, variables, tape=tape)
                    return
                if through == "compute":
                    method = "compute_gradients" if kind == "new" else "_compute_gradients"
                    pairs = getattr(optimizer, method)(loss, variables, tape=tape)
                    gradients = [gradient for gradient, _ in pairs]
                else:
                    if distributed and through == "tape":
                        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
                    gradients = tape.gradient(loss, variables)
                assert isinstance(gradients[0], tf.IndexedSlices)
                if through != "apply":  # The script sees the reduced gradients.
                    gradients[1] = tf.clip_by_norm(gradients[1], 0.5)
                optimizer.apply_gradients(zip(gradients, variables, strict=True))

            step = tf.function(step) if mode == "function" else step
            for ids in np.random.default_rng(1).integers(11, size=(3, 6)):
                step(tf.constant(ids[rows]))
            return [variable.numpy() for variable in variables]

        weights = train(slice(hvd.rank(), None, 2), True)
        assert_close(weights, train(slice(None), False))
        return weights

    assert_replicas(pair.run(work))


@long
def test_local_layers_and_their_slots_stay_with_each_rank(pair, kind):
    def work():
        import horovod.keras as hvd

        model, sgd = build(hvd.rank()), optimizers(kind).SGD(0.1, momentum=0.5)
        model.compile(hvd.PartialDistributedOptimizer(sgd, local_layers=model.layers[1]), "mse")
        x, y = (part[:BATCH] for part in data(hvd.rank()))
        fit(model, (x, y), epochs=1, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])

        w1, b1, _, _ = build(0).get_weights()
        _, _, w2, b2 = build(hvd.rank()).get_weights()
        gradient = 2 * (np.tanh(x @ w1 + b1) @ w2 + b2 - y).sum(0) / y.size
        assert_close(values(model)[3], b2 - 0.1 * gradient / 2)
        assert_close(values(sgd)[-1], -0.1 * gradient / 2)
        return values(model.layers[0])

    assert_replicas(pair.run(work))


@long
def test_a_warmup_corrects_the_momentum(pair, kind):
    def work():
        import horovod.keras as hvd

        keras = import_keras()
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        model.set_weights([np.zeros((1, 1))])
        optimizer = hvd.DistributedOptimizer(optimizers(kind).SGD(0.8, momentum=0.5))
        model.compile(optimizer, lambda _, output: output)  # The gradient is always 1.
        warmup = hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2)
        fit(model, [np.ones((2, 1), "float32")] * 2, 1, callbacks=[warmup])
        expected = -sum(rate * (2 - 0.5**i) for i, rate in enumerate([0.5, 0.6, 0.7, 0.8]))
        assert_close(values(model), [[[expected]]])

    pair.run(work)


@long
@pytest.mark.parametrize("file", ["model.h5", "model.keras", "saved_model"])
def test_each_format_holds_the_plain_optimizer_and_sync_batch_norm(pair, kind, file, tmp_path):
    def work():
        import horovod.tensorflow.keras as hvd
        from horovod.tensorflow import SyncBatchNormalization

        keras = import_keras()

        def trained(normalization, wrap, samples, batch):
            model = keras.Sequential([build(0), normalization])
            model.compile(wrap(optimizers(kind).SGD(0.05)), "mse")
            fit(model, samples, batch)
            return model

        model = trained(SyncBatchNormalization(), hvd.DistributedOptimizer, data(hvd.rank()), BATCH)
        reference = trained(keras.layers.BatchNormalization(), lambda o: o, data(), 2 * BATCH)
        assert_close(values(model), values(reference))
        model.save(path := str(tmp_path / f"{hvd.rank()}{file}"))
        assert not hasattr(keras.models.load_model(path).optimizer, "register_local_var")
        loaded = hvd.load_model(path)
        assert isinstance(loaded.optimizer, optimizers(kind).SGD)
        fit(loaded, data(hvd.rank()))
        fit(reference, data(), 2 * BATCH)
        assert_close(values(loaded), values(reference))

    pair.run(work)


@long
@pytest.mark.parametrize("passes", [1, 2])
def test_fit_in_a_session(pair, passes):
    def work():
        import tensorflow as tf

        import horovod.tensorflow.keras as hvd

        def train(model, optimizer, samples, batch, callbacks=()):
            model.compile(optimizer, "mse")
            schedule = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=1)
            fit(model, samples, batch, callbacks=[*callbacks, schedule])
            return model.get_weights()

        with tf.Graph().as_default(), tf.compat.v1.Session().as_default():
            sgd = optimizers("legacy").SGD
            options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
            model = build(hvd.rank())
            callbacks = [
                hvd.callbacks.BroadcastGlobalVariablesCallback(0),
                hvd.callbacks.MetricAverageCallback(),
            ]
            optimizer = hvd.DistributedOptimizer(sgd(0.1, momentum=0.5), **options)
            weights = train(model, optimizer, data(hvd.rank()), BATCH, callbacks)
            expected = train(build(0), sgd(0.1, momentum=0.5), data(), 2 * BATCH * passes)
            assert_close(weights, expected)

            assert hvd.allreduce(1.0 + hvd.rank()) == 1.5
            other = build(hvd.rank())
            hvd.broadcast_global_variables(1)
            assert_close(other.get_weights(), build(1).get_weights(), 0)
        return weights

    assert_replicas(pair.run(work))


@long
@pytest.mark.parametrize("backend", ["beside-tf-keras"])
def test_a_script_that_imports_tf_keras_beside_keras_3(pair):
    def work():
        import tf_keras

        import horovod.tensorflow.keras as hvd

        def train(seed, wrap, samples, batch, callbacks=()):
            model = tf_keras.Sequential([tf_keras.Input((5,)), tf_keras.layers.Dense(2)])
            model.set_weights([np.full((5, 2), seed), np.zeros(2)])
            model.compile(wrap(tf_keras.optimizers.Adam(0.05)), "mse")
            hvd.elastic.KerasState(model).commit()
            fit(model, samples, batch, callbacks=list(callbacks))
            return model.get_weights()

        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateScheduleCallback(0.05, 1),
        ]
        weights = train(hvd.rank(), hvd.DistributedOptimizer, data(hvd.rank()), BATCH, callbacks)
        assert_close(weights, train(0, lambda optimizer: optimizer, data(), 2 * BATCH))

    pair.run(work)
