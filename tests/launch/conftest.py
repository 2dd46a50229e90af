import pytest

from tests.support import sshd
from tests.support.hosts import Cluster
from tests.support.launcher import Launcher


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
