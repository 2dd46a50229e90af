import pytest

from tests.support.keras_workers import keras_ranks  # noqa: F401

OLDEST = [pytest.param(s, marks=pytest.mark.long) for s in ("keras3", "keras3-torch", "oldest-jax")]


@pytest.fixture(params=["tensorflow", "jax", "torch", *OLDEST])
def backend(request):
    return request.param


@pytest.fixture
def pair(keras_ranks, backend):  # noqa: F811
    """Two ranks on each back end of Keras 3 in turn, and in the long suite on its oldest ones."""
    return keras_ranks(backend)
