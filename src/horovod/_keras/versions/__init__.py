"""Finds the Keras that a script uses, and refuses the versions that cannot work.

There are three: Keras 3, the Keras 2 of TensorFlow 2.15, and `tf_keras`, which is Keras 2 for later
TensorFlows. A process may have Keras 3 and `tf_keras` side by side.
"""

import functools
import importlib
import os
import re
import sys
from typing import Any

from horovod._keras.versions.base import Version

__all__ = ["Version", "default", "of"]


def _require(name: str, package: Any, lowest: str, purpose: str = "") -> None:
    def numbers(version: str) -> list[int]:
        return [*map(int, re.findall(r"\d+", version))]

    if numbers(package.__version__) < numbers(lowest):
        raise ImportError(
            f"Roundel needs {name} {lowest} or later{purpose}, but this is {name} "
            f"{package.__version__}. Upgrade it."
        )


@functools.cache
def _load(package: str) -> Version:
    keras = importlib.import_module(package)
    if tensorflow := sys.modules.get("tensorflow"):
        _require("TensorFlow", tensorflow, "2.15")
    _require("Keras", keras, "2.15")
    if keras.__version__.startswith("2."):
        from horovod._keras.versions.keras2 import Keras2

        return Keras2(keras)
    if keras.backend.backend() == "jax":
        _require("JAX", sys.modules["jax"], "0.6.2")
        _require("Keras", keras, "3.10", " to train on JAX")
    from horovod._keras.versions.keras3 import Keras3

    return Keras3(keras)


def _load_default() -> Version:
    if os.environ.get("TF_USE_LEGACY_KERAS") not in (
        "1",
        "true",
        "True",
    ):  # As TensorFlow reads it.
        return _load("keras")
    try:
        return _load("tf_keras")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"TF_USE_LEGACY_KERAS asks for Keras 2, but {error.name} is not installed. Install "
            "the tf_keras that has TensorFlow's version number, or unset the variable."
        ) from error


default = _load_default()
"""The one that `tf.keras` stands for."""


def of(value: Any) -> Version:
    """The one that has made this model, layer or optimizer, or else the default."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return next((_load(name) for name in ("tf_keras", "keras") if name in packages), default)
