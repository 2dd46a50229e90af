import pytest

from tests.support.keras_workers import keras_ranks  # noqa: F401


@pytest.fixture(params=["tensorflow", "jax", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def pair(keras_ranks, backend):  # noqa: F811
    """Two ranks on each back end in turn."""
    return keras_ranks(backend)
