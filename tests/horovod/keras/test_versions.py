"""A version that cannot work gets one clear error at import."""

import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.side_workers import side_environment, side_python


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        ({"tensorflow": "2.9.3", "keras": "2.9.0"}, r"TensorFlow 2\.15 or later, but .* 2\.9\.3"),
        ({"tensorflow": "2.15.0", "keras": "2.14.0"}, r"Keras 2\.15 or later, but .* 2\.14\.0"),
        ({"jax": "0.6.2", "keras": "3.9.2"}, r"Keras 3\.10 or later to train on JAX"),
        ({"tensorflow": "2.22.0", "tf_keras": None}, "tf_keras is not installed"),
    ],
)
def test_an_unsupported_version_is_named(fresh_ranks, installed, words):
    def work():
        backend = SimpleNamespace(backend=lambda: next(iter(installed)))
        for name, version in installed.items():
            sys.modules[name] = version and SimpleNamespace(__version__=version, backend=backend)
        os.environ["TF_USE_LEGACY_KERAS"] = str(int("tf_keras" in installed))
        modules = ["keras", "tensorflow", "tensorflow.keras"]
        for module in modules if "tensorflow" in installed else modules[:1]:
            with pytest.raises(ImportError, match=words):
                importlib.import_module(f"horovod.{module}")

    fresh_ranks(1, init=False).run(work)


@pytest.mark.long
def test_a_real_old_jax_is_refused():
    command = [side_python("keras3"), "-c", "import horovod.keras"]
    variables = side_environment(KERAS_BACKEND="jax")
    errors = subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    assert "ImportError: Roundel needs JAX 0.6.2 or later, but this is JAX 0.4.26" in errors
