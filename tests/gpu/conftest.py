import pytest

from tests.gpu import layouts
from tests.support.ranks import Pool


@pytest.fixture(scope="session", params=layouts.LAYOUTS)
def _standing(request):
    standing = layouts.Standing(request.param)
    yield standing
    standing.pool.release()
    standing.pool.close()


@pytest.fixture
def anywhere(_standing):
    """A job on each GPU transport in turn."""
    return _standing.job()


@pytest.fixture
def fresh():
    """`fresh("ipc2", debug=1)`: a job on new processes, which the test may damage."""
    pool = Pool()
    yield lambda name, **settings: layouts.start(pool, name, **settings)
    pool.close()
