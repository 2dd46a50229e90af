"""A tiny model and its data, for use inside a rank."""

import numpy as np

from tests.support.keras_workers import import_keras

BATCH, STEPS = 3, 4


def build(seed):
    keras = import_keras()

    def dense(width, **options):
        start = keras.initializers.Constant(0.1 * seed)
        return keras.layers.Dense(width, bias_initializer=start, **options)

    model = keras.Sequential([keras.Input((5,)), dense(7, activation="tanh"), dense(2)])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.4, w.shape).astype("float32") for w in model.weights])
    return model


def data(rank=None, size=2):
    """One rank's samples, or all of them in the order that makes the joined batches."""
    random = np.random.default_rng(7)
    x, y = (random.normal(size=(STEPS * BATCH * size, n)).astype("float32") for n in (5, 2))
    return (x, y) if rank is None else (x[rank::size], y[rank::size])


def fit(model, samples, batch=BATCH, epochs=2, **options):
    options = {"batch_size": batch, "epochs": epochs, "shuffle": False, "verbose": 0} | options
    return model.fit(*samples, **options).history


def values(*owners):
    """Those of the variables of models, layers or optimizers."""
    keras = import_keras()
    read = keras.ops.convert_to_numpy if hasattr(keras, "ops") else keras.backend.get_value
    lists = [owner.variables for owner in owners]  # A method, in Keras 2's optimizers.
    return [np.array(read(v)) for found in lists for v in (found() if callable(found) else found)]


def assert_close(actual, expected, tolerance=2e-5):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_replicas(results):
    for result in results[1:]:
        assert_close(result, results[0], 0)
