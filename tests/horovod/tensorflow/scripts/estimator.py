"""An Estimator in the way of Horovod's users. Only rank 0 has the checkpoints, and evaluates."""

import numpy as np
import tensorflow.compat.v1 as tf

import horovod.tensorflow as hvd

X = np.random.default_rng(0).normal(size=(64, 5)).astype("float32")
Y = (X[:, 0] > X[:, 1]).astype("int32")


def model_fn(features, labels, mode, params):
    start = tf.glorot_uniform_initializer(seed=params["seed"])
    hidden = tf.layers.dense(features["x"], 7, tf.nn.relu, kernel_initializer=start)
    logits = tf.layers.dense(hidden, 2, kernel_initializer=start)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        accuracy = tf.metrics.accuracy(labels, tf.argmax(logits, 1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
    optimizer = params["wrap"](tf.train.MomentumOptimizer(0.1, 0.9))
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def batches(rank, size):
    dataset = tf.data.Dataset.from_tensor_slices(({"x": X}, Y))
    return dataset.shard(size, rank).batch(16 // size)


hvd.init()
config = tf.ConfigProto(inter_op_parallelism_threads=1)
estimator = tf.estimator.Estimator(
    model_fn,
    "model" if hvd.rank() == 0 else None,
    tf.estimator.RunConfig(session_config=config),
    {"seed": 1 + hvd.rank(), "wrap": hvd.DistributedOptimizer},
)
alone = tf.estimator.Estimator(model_fn, params={"seed": 1, "wrap": lambda optimizer: optimizer})
hook = hvd.BroadcastGlobalVariablesHook(0)
for _ in range(2):  # Each epoch has a new graph, and ends when the dataset does.
    estimator.train(lambda: batches(hvd.rank(), hvd.size()), hooks=[hook])
    alone.train(lambda: batches(0, 1))
    if hvd.rank() == 0:
        assert estimator.evaluate(lambda: batches(0, 1))["accuracy"] > 0

assert estimator.get_variable_names() == alone.get_variable_names()
for name in alone.get_variable_names():
    actual, expected = estimator.get_variable_value(name), alone.get_variable_value(name)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
print("steps", estimator.get_variable_value("global_step"))
