"""Real torchrun, and the mpirun of Open MPI and of MPICH, on one host and on two."""

import sys
from pathlib import Path

import pytest

from tests.support.hosts import require
from tests.support.launcher import ROOT
from tests.support.rendezvous import PROGRAM, finish, oks, start

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
FOLDERS = {"openmpi": Path(sys.executable).parent, "mpich": ROOT / ".venv-mpich/bin"}


@pytest.fixture(params=["openmpi", pytest.param("mpich", marks=pytest.mark.long)])
def mpi(request):
    folder = FOLDERS[request.param]
    require(
        None if (folder / "mpirun").exists() else f"{folder}/mpirun is missing: `make test-long`"
    )
    return folder


@pytest.mark.long
def test_torchrun_restarts_a_job_that_has_its_own_process_group(cluster):
    flags = ["--standalone", "--nproc-per-node", 2, "--max-restarts", 1]
    command = cluster.switch.command(*TORCHRUN, *flags, *PROGRAM, "beside_a_process_group")
    assert oks(start(command)) == ["0 2 3 127.0.0.1", "1 2 3 127.0.0.1"]


def test_torchrun_on_two_hosts(cluster):
    flags = ["--nnodes", 2, "--master-addr", "node0", "--node-rank"]
    hosts = enumerate(cluster.hosts[:2])
    agents = [start(host.command(*TORCHRUN, *flags, n, *PROGRAM, "plain")) for n, host in hosts]
    assert oks(*agents) == ["0 1 3 10.77.0.1 False", "1 1 3 10.77.0.2 False"]


def test_mpirun_on_one_host_needs_no_mpi4py(mpi):
    command = [
        mpi / "mpirun",
        "-np",
        "2",
        "-host",
        "localhost:2",
        mpi / "python",
        *PROGRAM,
        "plain",
    ]
    assert oks(start(command)) == ["0 2 3 127.0.0.1 False", "1 2 3 127.0.0.1 False"]


@pytest.mark.long
def test_mpirun_is_not_hidden_by_an_inherited_size_of_one(mpi):
    command = [mpi / "mpirun", "-np", "2", "-host", "localhost:2", mpi / "python", *PROGRAM]
    output = finish(start([*command, "plain"], WORLD_SIZE="1", RANK="0", HOROVOD_SIZE="1"))
    assert "ok 0 2 3" in output and "ok 1 2 3" in output
    assert output.count("a size of 1 in the environment is ignored") == 1


@pytest.mark.long
@pytest.mark.parametrize("inner", [("-m", "roundel", "run", "-np", "1"), TORCHRUN[1:]])
def test_ranks_of_mpirun_may_each_launch_a_job_of_one(mpi, cluster, inner):
    flags = ["--standalone", "--no-python"] if inner == TORCHRUN[1:] else []
    command = [mpi / "mpirun", "-np", 2, "-host", "localhost:2", sys.executable, *inner, *flags]
    job = start(cluster.hosts[0].command(*command, sys.executable, *PROGRAM, "plain"))
    assert oks(job) == ["0 1 1 127.0.0.1 False"] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "expected"), [(1, ["0 1 1"]), (2, ["0 2 3", "1 2 3"])], ids=["one", "two"]
)
def test_mpi_tells_the_size_if_the_launcher_sets_only_pmix_rank(size, expected):
    hide = ["env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"]
    command = [FOLDERS["openmpi"] / "mpirun", "-np", str(size), "-host", "localhost:2", *hide]
    job = start([*command, sys.executable, *PROGRAM, "plain"])
    assert oks(job) == [f"{line} 127.0.0.1 True" for line in expected]


def test_mpirun_on_two_hosts(mpi, cluster, access):
    ssh = " ".join([*access.flags, "-o", "StrictHostKeyChecking=accept-new"])
    command = [mpi / "mpirun", "-np", 2, "-host", "node0:1,node1:1", mpi / "python", *PROGRAM]
    env = access.env | {"PRTE_MCA_plm_ssh_args": ssh, "HYDRA_LAUNCHER_EXTRA_ARGS": ssh}
    job = start(cluster.hosts[0].command(*command, "plain"), **env)
    assert oks(job) == ["0 1 3 10.77.0.1 True", "1 1 3 10.77.0.2 True"]


def test_every_collective_over_mpi_flat_and_hierarchical(mpi, cluster, access):
    launcher = [mpi / "python", "-m", "roundel", "run", "--mpi", "-H", "node0:2,node1:1"]
    command = [*launcher, *access.flags, mpi / "python", *PROGRAM, "over_mpi"]
    job = start(cluster.hosts[0].command(*command), **access.env)
    assert oks(job) == ["0 node0", "1 node0", "2 node1"]


def test_a_rank_that_raises_ends_an_mpi_job_while_the_others_sleep(launch):
    command = [sys.executable, *PROGRAM, "raises_while_others_sleep"]
    job = launch("horovodrun", "-np", 2, "--mpi", *command)
    assert job.wait() == 1
    assert "ValueError: the real cause" in job.stderr
