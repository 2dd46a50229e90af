import pytest

import roundel
from tests.support.ranks import Pool


@pytest.fixture(scope="session")
def _shared_pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def ranks(_shared_pool):
    """`ranks(3, slot_bytes=64).run(work)`: a new job on processes that other tests use too."""
    yield _shared_pool.job
    _shared_pool.release()


@pytest.fixture
def fresh_ranks():
    """Like `ranks`, on new processes that the test may damage."""
    pool = Pool()
    yield pool.job
    pool.close()


@pytest.fixture
def alone():
    """A job of one in the test's own process."""
    roundel.init()
    yield
    roundel.shutdown()
