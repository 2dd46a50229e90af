import pytest

from tests.horovod.mxnet.support import MXNetPool


@pytest.fixture(scope="package")
def _mxnet_pool():
    pool = MXNetPool()
    yield pool
    pool.close()


@pytest.fixture
def mxnet_ranks(_mxnet_pool):
    """Like `ranks`, on processes that have MXNet."""
    yield _mxnet_pool.job
    _mxnet_pool.release()
