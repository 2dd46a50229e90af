"""`model.fit` on two ranks against one process, on each back end."""

from unittest import mock

import numpy as np
import pytest

from tests.support import jax_cases
from tests.support.keras_models import (
    BATCH,
    assert_close,
    assert_replicas,
    build,
    data,
    fit,
    values,
)
from tests.support.keras_workers import import_keras
from tests.support.logs import warnings_of

long = pytest.mark.long


def test_fit_equals_one_process(pair):
    def work():
        import keras

        import horovod.keras as hvd

        def adam():
            return keras.optimizers.AdamW(0.05, global_clipnorm=0.3)

        model, reference = build(hvd.rank()), build(0)
        optimizer = hvd.DistributedOptimizer(adam())
        assert isinstance(optimizer, keras.optimizers.AdamW)
        model.compile(optimizer, "mse")
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
        ]
        history = fit(model, data(hvd.rank()), callbacks=callbacks)
        reference.compile(adam(), "mse")
        assert_close(history["loss"], fit(reference, data(), 2 * BATCH)["loss"])
        assert_close(values(model, optimizer), values(reference, reference.optimizer))
        return values(model, optimizer)

    assert_replicas(pair.run(work))


@pytest.mark.parametrize("wrapped_by", ["compile", pytest.param("the user", marks=long)])
def test_an_overflow_on_one_rank_skips_the_step_on_all(pair, wrapped_by):
    def work():
        import keras

        import horovod.keras as hvd

        keras.mixed_precision.set_global_policy("mixed_float16")

        def train(rank, batch, wrap):
            x, y = data()
            x, y = x / 8, y / 8
            y[2 * BATCH + 1] = 3e4  # In rank 1's second batch.
            optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
            if wrapped_by == "the user":
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            model = build(0)
            model.compile(wrap(optimizer), "mse")
            fit(model, (x, y) if rank is None else (x[rank::2], y[rank::2]), batch, epochs=1)
            return model

        model = train(hvd.rank(), BATCH, hvd.DistributedOptimizer)
        reference = train(None, 2 * BATCH, lambda optimizer: optimizer)
        assert int(keras.ops.convert_to_numpy(model.optimizer.inner_optimizer.iterations)) == 3
        assert float(keras.ops.convert_to_numpy(model.optimizer.dynamic_scale)) == 2**14
        assert_close(values(model, model.optimizer), values(reference, reference.optimizer), 1e-3)
        return values(model, model.optimizer)

    assert_replicas(pair.run(work))


def test_accumulated_passes_make_one_step_and_one_reduction(pair):
    def work():
        import keras

        import horovod.keras as hvd
        from roundel._job.lifecycle import current_job

        model, reference = build(0), build(0)
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.Adam(0.05),
            backward_passes_per_step=2,
            average_aggregated_gradients=True,
            gradient_predivide_factor=4.0,
        )
        is_torch = keras.backend.backend() == "torch"
        model.compile(optimizer, "mse", steps_per_execution=1 if is_torch else 2)
        engine = current_job("test").world
        before = engine.activity().settled
        fit(model, data(hvd.rank()))
        per_step = 2 if is_torch else 1  # Eager code votes first.
        replica_checks = 2  # In the first two steps.
        assert engine.activity().settled - before == 4 * per_step + replica_checks
        reference.compile(keras.optimizers.Adam(0.05), "mse")
        fit(reference, data(), 4 * BATCH)
        assert_close(values(model, optimizer), values(reference, reference.optimizer))
        return values(model)

    assert_replicas(pair.run(work))


def test_a_checkpoint_on_one_rank_resumes_all(pair, tmp_path):
    def work():
        import keras

        import horovod.keras as hvd

        path = tmp_path / "best.keras"
        model = build(0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)), "mse")
        saver = hvd.callbacks.BestModelCheckpoint("loss", filepath=path)
        fit(model, data(hvd.rank()), epochs=1, callbacks=[saver] if hvd.rank() == 0 else [])
        if hvd.rank() == 0:
            plain = keras.models.load_model(path)
            assert not hasattr(plain.optimizer, "register_local_var")
            assert_close(values(plain, plain.optimizer), values(model, model.optimizer), 0)
            resumed = hvd.load_model(path)
        else:
            resumed = build(5)
            resumed.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.9)), "mse")
        start = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        fit(resumed, data(hvd.rank()), epochs=1, callbacks=[start])
        fit(model, data(hvd.rank()), epochs=1)
        assert_close(values(resumed, resumed.optimizer), values(model, model.optimizer), 0)
        return values(resumed)

    assert_replicas(pair.run(work))


@long
def test_a_custom_optimizer_under_loss_scaling_is_saved_as_itself(pair, tmp_path):
    def work():
        import keras

        import horovod.keras as hvd

        @keras.saving.register_keras_serializable("tests")
        class Custom(keras.optimizers.SGD):
            pass

        path, model = tmp_path / f"{hvd.rank()}.keras", build(0)
        inner = hvd.DistributedOptimizer(Custom(0.1, momentum=0.5))
        model.compile(keras.optimizers.LossScaleOptimizer(inner), "mse")
        model.optimizer.build(model.trainable_variables)
        model.save(path)
        loaded = hvd.load_model(path)
        assert type(loaded.optimizer.inner_optimizer) is Custom
        assert type(loaded.optimizer._optimizer) is keras.optimizers.LossScaleOptimizer
        assert_close(values(loaded.optimizer), values(model.optimizer), 0)

    pair.run(work)


def test_local_layers_are_neither_broadcast_nor_averaged(pair):
    def work():
        import keras

        import horovod.keras as hvd

        model = build(hvd.rank())
        optimizer = hvd.PartialDistributedOptimizer(
            keras.optimizers.SGD(0.1, momentum=0.5), local_layers=model.layers[1]
        )
        model.compile(optimizer, "mse")
        start = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        samples = [part[:BATCH] for part in data(hvd.rank())]
        fit(model, samples, epochs=1, callbacks=[start])

        x, y = samples
        w1, b1, _, _ = build(0).get_weights()
        _, _, w2, b2 = build(hvd.rank()).get_weights()
        gradient = 2 * (np.tanh(x @ w1 + b1) @ w2 + b2 - y).sum(0) / y.size
        assert_close(values(model)[3], b2 - 0.1 * gradient / 2)
        assert_close(values(optimizer)[-1], -0.1 * gradient / 2)
        return values(model.layers[0])

    assert_replicas(pair.run(work))


def test_unequal_numbers_of_batches_are_an_error_on_every_rank(pair):
    def work():
        import keras

        import horovod.keras as hvd
        from horovod._keras import versions

        model = build(0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        samples = [part[: BATCH * (1 + hvd.rank())] for part in data(hvd.rank())]
        with pytest.raises(Exception, match="has different kinds of operation across ranks"):
            fit(model, samples, callbacks=[hvd.callbacks.MetricAverageCallback()])
        versions.default.bridge.recover()
        assert float(hvd.allreduce(float(hvd.rank()))) == 0.5

    pair.run(work)


def test_warmup_and_schedule(pair):
    def work():
        import keras

        import horovod.keras as hvd

        rates = []

        class Recorder(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                rates.append(values(self.model.optimizer)[1])

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        model.set_weights([np.zeros((1, 1))])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.8, momentum=0.5))
        model.compile(optimizer, lambda _, output: output)  # The gradient is always 1.
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2),
            hvd.callbacks.LearningRateScheduleCallback(0.8, 0.1, start_epoch=3),
            Recorder(),
        ]
        history = fit(model, [np.ones((2, 1), "float32")] * 2, 1, epochs=4, callbacks=callbacks)
        assert_close(rates, [0.5, 0.6, 0.7, 0.8, 0.8, 0.8, 0.08, 0.08])
        assert_close(history["lr"], [0.6, 0.8, 0.8, 0.08])
        # Corrected momentum is a sum of gradients, times the present rate.
        expected = -sum(rate * (2 - 0.5**step) for step, rate in enumerate(rates))
        assert_close(values(model), [[[expected]]])

    pair.run(work)


def test_collectives_on_values(pair):
    def work():
        import keras

        import horovod.keras as hvd

        def check(actual, expected):
            assert keras.ops.is_tensor(actual)
            assert keras.ops.convert_to_numpy(actual).tolist() == expected

        rank = hvd.rank()
        check(hvd.allreduce(1.0 + rank), 1.5)
        check(hvd.allreduce(np.array([1, 2]) * (rank + 1), name="n", average=False), [3, 6])
        check(hvd.allreduce([2.0 * rank], op=hvd.Max, postscale_factor=3), [6])
        check(hvd.allgather([rank] * (rank + 1)), [0, 1, 1])
        check(hvd.broadcast(10 + rank, 1), 11)
        check(hvd.reducescatter(np.arange(3.0, dtype="float32") + rank), [[0.5, 1.5], [2.5]][rank])

    pair.run(work)


def test_misuse_is_refused(pair):
    def work():
        import keras

        import horovod.keras as hvd
        import roundel

        sgd = keras.optimizers.SGD()
        for call, words in [
            (lambda: hvd.DistributedOptimizer("sgd"), "takes a Keras optimizer"),
            (lambda: hvd.DistributedOptimizer(sgd, backward_passes_per_step=0), "at least 1"),
            (lambda: hvd.DistributedOptimizer(sgd, op=hvd.Max), "Sum or Adasum, not max"),
            (
                lambda: hvd.DistributedOptimizer(sgd, op=hvd.Sum, gradient_predivide_factor=2),
                "needs op=Average",
            ),
            (
                lambda: hvd.PartialDistributedOptimizer(sgd, local_layers=keras.layers.Dense(1)),
                "Build the model first",
            ),
            (
                lambda: hvd.DistributedOptimizer(sgd, compression=roundel.Compression.int8),
                "int8",
            ),
            (lambda: hvd.callbacks.BestModelCheckpoint().on_train_begin(), "nowhere to save"),
        ]:
            with pytest.raises(ValueError, match=words):
                call()
        with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
            hvd.broadcast_global_variables(0)

    pair.run(work)


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_a_gradient_that_only_one_rank_has(pair):
    def work():
        import keras

        import horovod.keras as hvd

        variables = [keras.Variable(np.ones(3, "float32")) for _ in range(3)]
        optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
        optimizer = hvd.DistributedOptimizer(hvd.DistributedOptimizer(optimizer), op=hvd.Sum)
        gradient = keras.ops.full((3,), 1.0 + hvd.rank())
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            optimizer.apply([gradient, gradient if hvd.rank() else None, None], variables)
        assert [keras.ops.convert_to_numpy(v)[0] for v in variables] == [-2.5, -1.5, 1]

    pair.run(work)


@pytest.mark.parametrize("backend", ["jax", pytest.param("oldest-jax", marks=long)])
def test_values_inside_and_outside_jax_jit(pair):
    def refused():
        import jax

        import horovod.keras as hvd

        with pytest.raises(TypeError, match=r"allgather cannot run inside jax\.jit"):
            jax.jit(hvd.allgather)(np.ones(2))

    pair.run(jax_cases.collectives_share_memory_with_jax, "cpu")
    pair.run(refused)


@long
@pytest.mark.parametrize("backend", ["jax"])
@pytest.mark.parametrize("passes", [1, 2])
def test_the_fit_that_the_gpu_test_runs(pair, passes):
    assert_replicas(pair.run(jax_cases.fit_equals_one_process, passes))


@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("keras3", marks=long)])
def test_xla_stays_off_on_a_host_with_a_gpu_unless_it_is_asked_for(pair, tmp_path):
    def work():
        import keras
        import tensorflow as tf

        import horovod.tensorflow.keras as hvd

        model, path = build(0), tmp_path / f"{hvd.rank()}.keras"
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        with mock.patch.object(tf.config, "list_physical_devices", return_value=[gpu]):
            model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        fit(model, data(hvd.rank()), epochs=1)

        model.compile(model.optimizer, "mse", jit_compile=True)
        with pytest.raises(ValueError, match="Pass jit_compile=False"):
            fit(model, data(hvd.rank()))
        model.save(path)
        assert not hvd.load_model(path).jit_compile
        return values(model)

    assert_replicas(pair.run(work))


@long
@pytest.mark.parametrize("backend", ["tensorflow", "keras3"])
def test_fit_with_sync_batch_norm_equals_one_process(pair):
    def work():
        import keras
        import tensorflow as tf

        import horovod.tensorflow as hvd

        def train(normalization, wrap, samples, batch):
            model = keras.Sequential([build(0), normalization])
            model.compile(wrap(keras.optimizers.SGD(0.05)), "mse")
            fit(model, samples, batch)
            return values(model.layers[0])

        # Keras 3.0.0's own layer has wrong gradients, so it is the reference for the rest only.
        plain = keras.layers.Lambda(
            lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x, 0), None, None, 1e-3)
        )
        synchronized = hvd.SyncBatchNormalization(center=False, scale=False)
        assert_close(
            train(synchronized, hvd.DistributedOptimizer, data(hvd.rank()), BATCH),
            train(plain, lambda optimizer: optimizer, data(), 2 * BATCH),
        )
        layer, reference = hvd.SyncBatchNormalization(), keras.layers.BatchNormalization()
        outputs = layer(data(hvd.rank())[0], training=True)
        assert_close(outputs, reference(data()[0], training=True)[hvd.rank() :: 2])
        assert_close(values(layer), values(reference))

    pair.run(work)


@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("keras2", marks=long)])
def test_a_model_that_is_never_called_is_broadcast_with_its_optimizers(pair):
    """As in a GAN, it has only a `train_step`, so Keras never marks it as built."""

    def work():
        import tensorflow as tf

        import horovod.tensorflow.keras as hvd

        keras = import_keras()

        class Trainer(keras.Model):
            def __init__(self, wrap, seed):
                super().__init__()
                self.network = build(seed)
                self.steppers = {"only": wrap(keras.optimizers.SGD(0.1 + seed, momentum=0.5))}
                self.compile()

            def train_step(self, batch):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self.network(batch[0]) - batch[1]) ** 2)
                weights = self.network.trainable_weights
                pairs = zip(tape.gradient(loss, weights), weights, strict=True)
                self.steppers["only"].apply_gradients(pairs)
                return {"loss": loss}

        model, reference = Trainer(hvd.DistributedOptimizer, hvd.rank()), Trainer(lambda o: o, 0)
        fit(model, data(hvd.rank()), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        fit(reference, data(), 2 * BATCH)
        assert_close(values(model.network), values(reference.network))

    pair.run(work)


@pytest.mark.parametrize("backend", ["tensorflow"])
def test_a_model_that_the_first_batch_builds_is_broadcast_after_it(pair):
    def work():
        import keras

        import horovod.tensorflow.keras as hvd

        keras.utils.set_random_seed(hvd.rank())
        model = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(2)])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
        fit(model, data(hvd.rank()), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(1)])
        return model.get_weights(), values(model.layers[0])

    weights, seeds = zip(*pair.run(work), strict=True)
    assert_replicas(weights)
    assert (seeds[0][0] != seeds[1][0]).any()


@long
@pytest.mark.parametrize("backend", ["torch"])
def test_torch_compile(pair):
    def work():
        import keras
        import torch

        import horovod.keras as hvd

        model, reference = build(0), build(0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", jit_compile=True)
        with torch.compiler.set_stance(force_backend="eager"):  # Traces, and generates no code.
            fit(model, data(hvd.rank()))
        reference.compile(keras.optimizers.SGD(0.1), "mse")
        fit(reference, data(), 2 * BATCH)
        assert_close(values(model), values(reference))

    pair.run(work)


def test_a_forgotten_broadcast_is_logged_once(pair):
    def work():
        import keras

        import horovod.keras as hvd

        model = build(hvd.rank())
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), op=hvd.Adasum), "mse")
        return warnings_of(lambda: fit(model, data(hvd.rank()), epochs=3))

    for (message,) in pair.run(work):
        assert 'Replicas differ in the parameter "variable 0 (kernel), sampled"' in message
        assert "rank 1:" in message and "BroadcastGlobalVariablesCallback(0)" in message


def test_drift_is_logged_within_ten_steps_and_a_join_is_not_drift(pair):
    def work():
        import keras

        import horovod.keras as hvd
        import roundel

        model, (x, y) = build(0), data(hvd.rank())
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")

        def train(steps):
            for _ in range(steps):
                model.train_on_batch(x[:BATCH], y[:BATCH])

        assert not warnings_of(lambda: train(2 + 9 * hvd.rank()))
        roundel.join()
        # The replicas now differ for one step, as in a script that broadcasts after its first.
        assert not warnings_of(lambda: train(1))
        model.set_weights(roundel.broadcast_object(model.get_weights()))
        assert not warnings_of(lambda: train(8))
        bias = model.trainable_variables[-1]
        bias.assign(bias + 1e-6 * hvd.rank())
        return warnings_of(lambda: train(10))

    for (message,) in pair.run(work):
        assert "Replicas differ" in message and "(bias)" in message
