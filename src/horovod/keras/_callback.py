"""The base of this package's callbacks."""

from typing import Any

from horovod._keras import versions

keras = versions.default.keras
Logs = dict[str, Any] | None


class Callback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Subclasses act in `on_batch_begin` and `on_batch_end`, as Horovod's do, since those are the
    methods that scripts override. Keras calls them for training batches only.

    Keras 2 asks the three questions below, which a callback of Keras 3 could not answer. That
    matters when a script imports `tf_keras` and leaves `tf.keras` as it is.
    """

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return True

    def _implements_predict_batch_hooks(self) -> bool:
        return True
