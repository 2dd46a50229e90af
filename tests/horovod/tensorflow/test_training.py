"""Hand-written training loops against one process."""

import numpy as np
import pytest

from tests.support.keras_models import assert_close, assert_replicas, build, data, values


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("through", ["tape", "optimizer"])
def test_a_loop_with_an_embedding_equals_one_process(trio, mode, through):
    def work():
        import keras
        import tensorflow as tf

        import horovod.tensorflow as hvd

        def train(seed, rows, distributed):
            random = np.random.default_rng(seed)
            table, scale = (tf.Variable(random.normal(size=s)) for s in ((11, 3), (3,)))
            unused = tf.Variable(0.0)
            optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
            if distributed and through == "optimizer":
                optimizer = hvd.DistributedOptimizer(optimizer)

            def step(ids):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((tf.gather(table, ids) * scale - 1) ** 2)
                if distributed and through == "tape":
                    tape = hvd.DistributedGradientTape(tape)
                gradients = tape.gradient(loss, {"t": table, "s": scale, "u": unused})
                assert isinstance(gradients["t"], tf.IndexedSlices) and gradients["u"] is None
                optimizer.apply_gradients([(gradients["t"], table), (gradients["s"], scale)])

            def start():
                hvd.broadcast_variables([table, scale, *optimizer.variables], 0)

            if mode == "function":
                step, start = tf.function(step), tf.function(start)
            if distributed:
                start()
            for ids in np.random.default_rng(1).integers(11, size=(3, 6)):
                step(tf.constant(ids[rows]))
            return [table.numpy(), scale.numpy()]

        weights = train(hvd.rank(), slice(hvd.rank(), None, 3), True)
        assert_close(weights, train(0, slice(None), False), 1e-7)
        return weights

    assert_replicas(trio.run(work))


def test_tape_options(pair):
    def work():
        import tensorflow as tf

        import horovod.tensorflow as hvd
        from horovod.tensorflow.compression import FP16Compressor

        rank, x = hvd.rank(), tf.Variable([1.0, 2.0])

        def gradient(loss, **options):
            with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
                value = loss()
            return tape.gradient(value, x)

        assert_close(
            gradient(lambda: x * (1.0001 + rank), compression=FP16Compressor), [1.5] * 2, 0
        )
        assert_close(gradient(lambda: x * (1 + rank), op=hvd.Sum), [3, 3])
        assert_close(gradient(lambda: x[rank], op=hvd.Adasum), [1, 1])
        assert_close(gradient(lambda: tf.gather(x, [rank]), sparse_as_dense=True), [0.5, 0.5])
        assert_close(gradient(lambda: tf.gather(x, [0]) if rank else x * 1), [1, 0.5])
        first = hvd.add_process_set([0])
        assert_close(gradient(lambda: x * (1 + rank), process_set=first), [1 + rank] * 2)

        with tf.GradientTape() as outer:
            slope = gradient(lambda: x**3 * (1 + rank))
        assert_close(outer.gradient(slope, x), 6 * x.numpy() * (1 + rank))

        model = build(0)
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(model(data(rank)[0]))
        own = tape.gradient(loss, model.weights)
        partial = hvd.PartialDistributedGradientTape(tape, local_layers=[model.layers[1]])
        expected = [*hvd.grouped_allreduce(own[:2]), own[2] / 2, own[3] / 2]
        assert_close(partial.gradient(loss, model.weights), expected)

    pair.run(work)


def test_graphs_that_have_different_gradients_are_an_error(pair):
    def work():
        import tensorflow as tf

        import horovod.tensorflow as hvd

        variables = [tf.Variable(1.0, name=name) for name in "ab"]

        @tf.function
        def step():
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = variables[hvd.rank()] ** 2
            return tape.gradient(loss, variables)

        with pytest.raises(tf.errors.OpError, match=r"variable 1 \(b:0\)"):
            step()

    pair.run(work)


def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(trio):
    def work():
        import keras
        import tensorflow as tf

        import horovod.tensorflow as hvd

        random = np.random.default_rng(0)
        x, y = random.normal(3, 2, (2, 7, 4, 3)).astype("float32")
        rows = [slice(0, 1), slice(1, 5), slice(5, 7)][hvd.rank()]

        def run(layer, x, y, mask):
            x = tf.convert_to_tensor(x)
            with tf.GradientTape() as tape:
                tape.watch(x)
                output = layer(x, training=True, mask=mask)
                loss = tf.reduce_sum(output**2 * y)
            return output, tape.gradient(loss, x)

        for mask in (None, tf.constant(random.random((7, 4)) > 0.3)):
            layer, reference = hvd.SyncBatchNormalization(), keras.layers.BatchNormalization()
            own = None if mask is None else mask[rows]
            layer.build(x.shape)
            actual = tf.function(run)(layer, x[rows], y[rows], own)
            assert_close(actual, [whole[rows] for whole in run(reference, x, y, mask)], 2e-4)
            assert_close(values(layer), values(reference))
        if hvd.rank() == 0:
            copy = keras.layers.deserialize(keras.layers.serialize(layer))
            assert copy(x, training=False).shape == x.shape

    trio.run(work)
