"""Launching over a real sshd, on hosts that resolve their own names to 127.0.1.1."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import horovod
import roundel
from tests.support import programs, sshd
from tests.support.hosts import Cluster
from tests.support.launcher import is_gone, wait_until
from tests.support.ranks import Raised, Worker

SLEEP = ("sh", "-c", "setsid sleep 600 & echo ready $$ $!; exec sleep 600")


@pytest.fixture
def run(launch, cluster, access):
    def start(*words, env=None, flags=access.flags):
        env = access.env | (env or {})
        return launch("roundel", "run", *flags, *words, env=env, host=cluster.hosts[0])

    yield start
    for host in cluster.hosts:
        host.mend()


def sleepers(job):
    job.wait_for("ready", 2)
    return [int(pid) for line in job.stdout.splitlines() for pid in line.split()[2:]]


def test_rank_0_serves_a_process_group_wherever_the_script_says(run):
    program = [sys.executable, "-m", "tests.support.programs", "process_groups", *range(2001, 2005)]
    assert run("-H", "node1,node0", *program).succeed() == ["[0] ok 10.77.0.2", "[1] ok 10.77.0.2"]


def test_a_job_spans_the_hosts_of_a_file(run, tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfnode0 slots=1 # here\r\n\r\nnickname:2\r\n")
    job = run("--hostfile", "hosts", sys.executable, "-m", "tests.support.programs", "plain")
    assert job.succeed() == [
        "[0] ok 0 1 7 10.77.0.1 False",
        "[1] ok 1 2 7 10.77.0.2 False",
        "[2] ok 2 2 7 10.77.0.2 False",
    ]
    assert job.stderr == ""


def test_folder_variables_and_arguments_arrive_as_text(run, tmp_path):
    nasty = "a b'\"$(touch x); \\ `y`\nz"
    script = '[ "$1" = "$NOTE" ] && echo $(hostname) "$(pwd)" ${#1} ${DISPLAY-none}'
    job = run(
        "-H", "node1,node2", "sh", "-c", script, "sh", nasty, env={"NOTE": nasty, "DISPLAY": "0"}
    )
    assert job.succeed() == [f"[{n}] node{n + 1} {tmp_path} {len(nasty)} none" for n in range(2)]
    assert job.stderr == "" and not (tmp_path / "x").exists()


def test_no_secret_is_on_a_command_line_and_one_interface_listens(run):
    script = "echo ready $ROUNDEL_SECRET; exec sleep 600"
    job = run("-H", "node0,node1", "sh", "-c", script, env={"API_TOKEN": "hunter2" * 2})
    job.wait_for("ready", 2)
    (secret,) = {line.split()[-1] for line in job.stdout.splitlines()}
    lines = "".join(str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"]))
    assert len(secret) == 64 and secret not in lines and "hunter2" * 2 not in lines
    tables = "".join(table.read_text() for table in Path(f"/proc/{job.pid}/net").glob("tcp*"))
    listeners = [row[1] for row in map(str.split, tables.splitlines()) if row[3] == "0A"]
    assert [place[:8] for place in listeners if int(place[-4:], 16) != sshd.PORT] == ["01004D0A"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_losing_the_launcher_ends_the_remote_ranks(run, number):
    job = run("-H", "node1,node2", *SLEEP)
    pids = sleepers(job) + job.tree()
    job.signal(number)
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.long
def test_each_side_notices_a_cut_link_without_the_other(run, cluster):
    job = run("-H", "node0,node1", *SLEEP, env={"ROUNDEL_PEER_TIMEOUT": "2"})
    pids = sleepers(job)
    job.signal(signal.SIGSTOP)
    cluster.hosts[1].cut()
    wait_until(lambda: sum(map(is_gone, pids)) == 2)
    job.signal(signal.SIGCONT)
    assert job.wait() == 1
    assert "Lost the host node1, with rank 1" in job.stderr
    assert all(map(is_gone, pids))


def test_a_silent_host_is_named_and_nothing_starts(run, cluster):
    cluster.hosts[2].cut()
    job = run("-H", "node0,node2", "--start-timeout", 1, "echo", "started")
    assert job.wait() == 1
    assert "Cannot start ranks on node2: no answer within 1 s" in job.stderr
    assert job.stdout == ""


def test_a_refused_login_is_shown_in_sshs_words(run):
    job = run("-H", "node1", "true", flags=["-p", sshd.PORT])
    assert job.wait() == 1
    assert "Cannot start ranks on node1" in job.stderr and "Permission denied" in job.stderr


def test_a_remote_failure_names_its_host(run):
    job = run("-H", "node0,node1", "sh", "-c", "[ $RANK = 0 ] || { echo oh >&2; exit 7; }")
    assert job.wait() == 7
    assert job.stderr.endswith("rank 1 (on node1) exited with status 7. Its last words:\noh\n")


def test_a_host_that_cannot_reach_the_chosen_interface_is_named(run):
    job = run("-H", "node1", "--network-interface", "lo", "sleep", 600)
    assert job.wait() == 1
    assert "cannot reach the launcher at 127.0.0.1" in job.stderr


def test_horovod_run_brings_results_back_from_other_hosts(cluster, access):
    def call():
        cluster_host.enter()
        os.environ.update(env)
        return horovod.run(
            programs.three_lives, num_proc=2, hosts="node1:1,node2:1", ssh_port=sshd.PORT,
            ssh_identity_file=key, network_interface="eth0",
        )  # fmt: skip

    cluster_host, env, key, worker = cluster.hosts[0], access.env, access.flags[-1], Worker()
    try:
        worker.send(call, [])
        worker.connection.poll(240)
        results = worker.receive()
    finally:
        worker.kill()
    assert not isinstance(results, Raised), results.trace
    assert results == [(0, 1, 3, "10.77.0.2"), (1, 1, 3, "10.77.0.3")]


@pytest.mark.long
def test_four_hosts_of_eight_ranks():
    def work():
        programs.every_collective()
        return roundel.local_size(), roundel.cross_size(), programs.bits()

    with Cluster(4) as cluster:
        assert cluster.job([8] * 4).run(work, timeout=1800) == [(8, 4, 2**32 - 1)] * 32
