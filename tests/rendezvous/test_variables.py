"""How init() reads each launcher's variables. The ranks here are workers that are given them."""

import multiprocessing
import os
import socket
import subprocess
import sys
import uuid

import pytest

import roundel
from roundel._job import lifecycle
from roundel._rendezvous import bootstrap, launchers
from roundel._rendezvous.locator import StoreLocator
from roundel._settings import Settings
from tests.support import programs
from tests.support.launcher import ROOT
from tests.support.ranks import Raised
from tests.support.rendezvous import become, by_hand, lives

TORCH = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
BATCH = {"SLURM_JOB_ID": "5", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[1-2]"}
ONE_TASK = STEP | {"SLURM_STEP_NUM_TASKS": "1"}
PMIX = {"PMIX_RANK": "1", "PMIX_NAMESPACE": "job"}
OURS = {"RANK": "4", "SIZE": "5", "GLOO_RENDEZVOUS_ADDR": "a", "GLOO_RENDEZVOUS_PORT": "1"}
OURS = {f"HOROVOD_{name}": value for name, value in OURS.items()}


def innermost(env):
    found = launchers.detect(Settings.from_environment(env), env)
    return (found[0].launcher, found[0].rank, found[0].size) if found else None


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        (BATCH, None),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, None),
        (STEP | {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "3"}, ("srun", 3, 4)),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.5.0"}, ("srun", 0, 1)),
        (ONE_TASK | {"PMI_RANK": "1", "PMI_SIZE": "3"}, ("mpirun", 1, 3)),
        (OPEN_MPI | {"WORLD_SIZE": "1", "RANK": "0"}, ("mpirun", 2, 3)),
        (OPEN_MPI | OURS | {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "1"}, ("mpirun", 2, 3)),
        (STEP | {"WORLD_SIZE": "1", "ROUNDEL_SIZE": "1"}, ("srun", 0, 4)),
        (TORCH | {"HOROVOD_SIZE": "1"}, ("torchrun", 1, 2)),
        ({"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "2"}, ("mpirun", 1, 2)),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "1"}, ("mpirun", 0, 1)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2"} | PMIX, ("mpirun", 1, 2)),
        (PMIX | {"WORLD_SIZE": "1"}, ("mpirun", 1, launchers.UNKNOWN)),
        ({"MASTER_ADDR": "a", "MASTER_PORT": "1", "RANK": " "}, None),
        ({"WORLD_SIZE": "1"}, ("torchrun", 0, 1)),
        (STEP, ("srun", 0, 4)),
        (STEP | {"PMI_RANK": "0", "PMI_SIZE": "4"}, ("srun", 0, 4)),
        (STEP | {"WORLD_SIZE": "4", "MASTER_ADDR": "n1"}, ("srun", 0, 4)),
        (STEP | TORCH, ("torchrun", 1, 2)),
        (STEP | OPEN_MPI, ("mpirun", 2, 3)),
        (STEP | TORCH | OURS, ("roundel", 4, 5)),
        (OURS | TORCH | {"TORCHELASTIC_RUN_ID": "x"}, ("torchrun", 1, 2)),
    ],
)
def test_the_innermost_launcher_counts(env, expected):
    assert innermost(env) == expected


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HOROVOD_RANK": "1"}, "half set: HOROVOD_RANK, but not HOROVOD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "but not MASTER_PORT, MASTER_ADDR"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "but not OMPI_COMM_WORLD_RANK"),
        ({"PMI_RANK": "0"}, "but not PMI_SIZE"),
        ({"PMIX_RANK": "0"}, "half set: PMIX_RANK"),
        ({"PALS_RANKID": "0", "WORLD_SIZE": "1"}, "half set: PALS_RANKID"),
        ({"ALPS_APP_PE": "1"}, "half set: ALPS_APP_PE"),
        (ONE_TASK | {"MV2_COMM_WORLD_RANK": "1"}, "but not MV2_COMM_WORLD_SIZE"),
        (ONE_TASK | {"RANK": "1", "WORLD_SIZE": "2"}, "but not MASTER_PORT"),
        (BATCH | {"SLURM_PROCID": "1"}, "but not SLURM_STEP_NUM_TASKS"),
        (BATCH | {"SLURM_STEP_ID": "0"}, "but not SLURM_STEP_NUM_TASKS"),
        (TORCH | {"RANK": "2"}, "rank 2 of 2"),
        (TORCH | {"RANK": "-1"}, "RANK is '-1', but must be a whole number"),
        (STEP | {"SLURM_STEP_NODELIST": "n[2-1]"}, "Cannot read SLURM_STEP_NODELIST"),
    ],
)
def test_variables_that_make_no_job_are_an_error(env, message):
    with pytest.raises(roundel.StartupError, match=message):
        innermost(env)


def under_srun(size, nodes, **more):
    job = str(uuid.uuid4().int % 10**12)
    common = STEP | {"SLURM_JOB_ID": job, "SLURM_STEP_NODELIST": nodes} | more
    return [
        common | {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_PROCID": str(r)} for r in range(size)
    ]


def test_srun_on_one_host_listens_on_loopback_only(fresh_ranks):
    job = fresh_ranks(3, init=False)
    job.run(become, under_srun(3, "here"), pass_rank=True)
    assert job.run(lives) == [(r, 3, 7, "127.0.0.1", ["127.0.0.1"] * (r == 0)) for r in range(3)]


@pytest.mark.parametrize("everyone", [under_srun(3, "node[0-1]"), by_hand(3, "node0")])
def test_ranks_on_two_hosts_find_rank_0_though_its_first_port_is_taken(cluster, everyone):
    launch = launchers.detect(Settings(), everyone[0])[0]
    port = StoreLocator(launch, range(3), Settings())._ports[0]
    job = cluster.job([2, 1, 0], init=False)
    job.run(become, everyone, pass_rank=True)
    with cluster.hosts[0].network(), socket.socket() as taken:
        taken.bind((cluster.hosts[0].address, port))
        assert job.run(lives) == [
            (0, 2, 7, "10.77.0.1", ["10.77.0.1"]),
            (1, 2, 7, "10.77.0.1", []),
            (2, 1, 7, "10.77.0.2", []),
        ]


def test_a_users_process_group_keeps_master_port_to_itself(cluster):
    job = cluster.job([2, 0, 0], init=False)
    job.run(become, by_hand(2, "localhost"), pass_rank=True)
    job.run(programs.beside_a_process_group)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_comes_is_named(fresh_ranks, absent):
    job = fresh_ranks(2, init=False)
    job.run(become, under_srun(2, "here", ROUNDEL_START_TIMEOUT="0.2"), pass_rank=True)
    outcome = job.attempt(lambda rank: rank == absent or roundel.init(), pass_rank=True)[1 - absent]
    assert f"rank {absent} did not reach init() within 0.2 s" in str(outcome.error)


@pytest.mark.parametrize("launcher", ["roundel", "srun"])
def test_some_ranks_form_jobs_of_their_own(cluster, launcher):
    def work(rank):
        found = []
        for teams in ([[2, 1], [0]], [[0, 1, 2]], [[1], [0, 2]]):
            team = next(team for team in teams if rank in team)
            lifecycle.start(lambda settings, team=team: bootstrap.find_ranks_among(settings, team))
            found.append((roundel.rank(), roundel.allgather_object(rank)))
            roundel.shutdown()
        for wrong in ([rank, rank], [rank, 3], [(rank + 1) % 3]):
            with pytest.raises(ValueError, match="init: "):
                bootstrap.find_ranks_among(Settings.from_environment(), wrong)
        return found

    job = cluster.job([1, 1, 1], init=False)
    if launcher == "srun":
        job.run(become, under_srun(3, "node[0-2]"), pass_rank=True)
    assert job.run(work, pass_rank=True) == [
        [(0, [0]), (0, [0, 1, 2]), (0, [0, 2])],
        [(1, [2, 1]), (1, [0, 1, 2]), (0, [1])],
        [(0, [2, 1]), (2, [0, 1, 2]), (1, [0, 2])],
    ]


def test_a_process_that_a_rank_starts_is_a_job_of_one(fresh_ranks):
    def work():
        earlier = dict(os.environ, PYTHONPATH=str(ROOT))
        roundel.init()
        if roundel.rank() == 1:
            code = "import roundel; roundel.init(); print(roundel.size())"
            child = subprocess.run([sys.executable, "-c", code], env=earlier, capture_output=True)
            assert child.stdout == b"1\n" and b"that rank 1 started" in child.stderr
        roundel.shutdown()
        fork = multiprocessing.get_context("fork").Process(
            target=lambda: (roundel.init(), os._exit(10 + roundel.size()))
        )
        fork.start()
        fork.join()
        return fork.exitcode, programs.three_lives()[2]

    assert fresh_ranks(2, init=False).run(work) == [(11, 3)] * 2


def test_an_unreachable_store_is_one_plain_error(fresh_ranks, tmp_path):
    def work(port):
        os.environ.update(ROUNDEL_GLOO_RENDEZVOUS_PORT=str(port), ROUNDEL_SIZE="2")
        os.dup2(os.open(tmp_path / "stderr", os.O_CREAT | os.O_WRONLY), 2)
        roundel.init()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        (outcome,) = fresh_ranks(1, init=False).attempt(work, deaf.getsockname()[1], timeout=60)
    assert isinstance(outcome.error, roundel.StartupError)
    assert "Cannot reach the rendezvous at 127.0.0.1" in str(outcome.error)
    assert (tmp_path / "stderr").read_text() == ""


def test_mpi_needs_ranks_that_mpirun_started(fresh_ranks):
    for outcome in fresh_ranks(2, init=False, controller="mpi").attempt(roundel.init):
        assert isinstance(outcome, Raised) and "roundel run --mpi" in str(outcome.error)
