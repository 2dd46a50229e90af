import pytest

from tests.support.keras_workers import keras_ranks  # noqa: F401


@pytest.fixture
def setup():
    """Modules that are marked with `EVERY_VERSION` replace it."""
    return "tensorflow"


@pytest.fixture
def pair(keras_ranks, setup):  # noqa: F811
    return keras_ranks(setup, 2)


@pytest.fixture
def trio(keras_ranks, setup):  # noqa: F811
    return keras_ranks(setup, 3)
