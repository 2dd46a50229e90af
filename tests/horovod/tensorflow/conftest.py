import pytest

from tests.support.keras_workers import keras_ranks  # noqa: F401


@pytest.fixture
def pair(keras_ranks):  # noqa: F811
    return keras_ranks("tensorflow", 2)


@pytest.fixture
def trio(keras_ranks):  # noqa: F811
    return keras_ranks("tensorflow", 3)
