import pytest

import roundel
from tests.support import sshd
from tests.support.collectives import LAYOUTS
from tests.support.fake_gpus import Topology
from tests.support.hosts import Cluster
from tests.support.launcher import Launcher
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


@pytest.fixture
def topology(monkeypatch):
    """Three make-believe GPUs, which nvidia-smi lists in the opposite order."""
    return Topology(monkeypatch)


@pytest.fixture(params=LAYOUTS)
def anywhere(request, ranks):
    """A job on each transport in turn."""
    layout, settings = LAYOUTS[request.param]
    return ranks(layout, **settings)


@pytest.fixture(params=[3, "aab"], ids=["host", "hosts"])
def trio(request, ranks):
    return ranks(request.param)


@pytest.fixture
def launch(tmp_path):
    """`launch("roundel", "run", ...)` starts that command in `tmp_path`."""
    started = []

    def start(*words, **options):
        started.append(Launcher(words, tmp_path, **options))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3, debian=True) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def access(cluster, tmp_path_factory):
    with sshd.serve(cluster.hosts, tmp_path_factory.mktemp("ssh")) as granted:
        yield granted
