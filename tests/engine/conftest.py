import pytest

from tests.engine.reference import LAYOUTS


@pytest.fixture(params=LAYOUTS)
def anywhere(request, ranks):
    """A job on each transport in turn."""
    layout, settings = LAYOUTS[request.param]
    return ranks(layout, **settings)


@pytest.fixture(params=[3, "aab"], ids=["host", "hosts"])
def trio(request, ranks):
    return ranks(request.param)
