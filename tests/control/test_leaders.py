"""Real ranks whose leader or judge is lost, frozen or busy. Rank 0 is the first judge."""

import ctypes
import os
import resource
import signal
import socket
import time

import psutil
import pytest
import torch

import roundel
from tests.support.c10d import default_group
from tests.support.logs import warnings_of
from tests.support.ranks import Raised

ENDS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "finishes": roundel.shutdown,
    "freezes": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "holds the GIL": lambda: ctypes.PyDLL(None).sleep(100),
}
LONG = pytest.mark.long


def message(outcome, kind):
    assert isinstance(outcome, Raised) and type(outcome.error) is kind, outcome
    return str(outcome.error)


@pytest.mark.parametrize(
    "end", [pytest.param(end, marks=[LONG] * (end == "freezes")) for end in ENDS]
)
def test_a_set_outlives_all_leaders_and_still_hears_of_its_own_loss(fresh_ranks, end):
    def work():
        others = roundel.add_process_set([1, 3, 4, 6])
        if not others.included():
            return ENDS[end]()
        time.sleep(2.5 if end == "freezes" else 0.2)
        ranks = torch.full((4,), roundel.rank())
        assert roundel.alltoall(ranks, process_set=others).tolist() == [1, 3, 4, 6]
        if roundel.rank() == 4:
            os._exit(7)
        if roundel.rank() != 6:  # It has no data connection that could tell it.
            time.sleep(60)
        roundel.barrier(process_set=others)

    job = fresh_ranks("aabbbcc", peer_timeout=2 if end == "freezes" else 30)
    job.start(work)
    text = message(job.collect([6], timeout=20)[0], roundel.PeerLostError)
    assert "rank 4 (on b) exited with status 7" in text


@pytest.mark.parametrize(
    ("frozen", "named"),
    [([0], "rank 0 (on a)"), pytest.param([2, 3, 4], "ranks 2-4 (on b)", marks=LONG)],
)
def test_exactly_the_frozen_ranks_are_named(fresh_ranks, frozen, named):
    def work():
        if roundel.rank() in frozen:
            ENDS["freezes"]()
        roundel.barrier()

    job = fresh_ranks("aabbbc", peer_timeout=2)
    job.start(work)
    for outcome in job.collect([r for r in range(6) if r not in frozen], timeout=20):
        assert f": {named} gave no sign of life" in message(outcome, roundel.PeerLostError)


@LONG
def test_a_busy_rank_is_not_blamed_when_its_leader_leaves(fresh_ranks):
    def work():
        pair = roundel.add_process_set([1, 3])
        if not pair.included():
            time.sleep(0.3)
            return roundel.shutdown()
        if roundel.rank() == 3:
            ctypes.PyDLL(None).sleep(4)
        return roundel.allreduce(torch.ones(1), op="sum", process_set=pair).item()

    assert fresh_ranks("aabb", peer_timeout=1.5).run(work) == [None, 2, None, 2]


@pytest.mark.parametrize("layout", [4, pytest.param("abab", marks=LONG)])
def test_another_judge_names_a_deadlock_after_the_first_has_left(fresh_ranks, layout):
    def work():
        rest = roundel.add_process_set([1, 2, 3])
        if not rest.included():
            time.sleep(0.8)  # It has had the reports by now.
            return roundel.shutdown()
        roundel.barrier(name=str(roundel.rank() == 2), process_set=rest)

    for outcome in fresh_ranks(layout).attempt(work, timeout=20)[1:]:
        assert "ranks 1, 3:" in message(outcome, roundel.DeadlockError)


@LONG
def test_a_judge_that_holds_the_gil_is_named_in_a_warning_and_then_resumes(fresh_ranks):
    def long_save():
        ctypes.PyDLL(None).sleep(5)

    def work():
        if roundel.rank() == 0:
            long_save()
        roundel.barrier()
        with pytest.raises(roundel.DeadlockError):
            roundel.barrier(name=str(roundel.rank()))

    judge, first, other = fresh_ranks("aab", stall_check_time_seconds=2).run(warnings_of, work)
    assert not judge and not other
    assert "for rank 0" in first[0] and "long_save" in first[0]


def test_only_pairs_that_talk_are_connected_and_shutdown_closes_all(fresh_ranks):
    def connections():
        found = psutil.Process().net_connections("tcp")
        return sum(c.status == psutil.CONN_ESTABLISHED for c in found)

    def work():
        roundel.init()
        roundel.alltoall(torch.ones(6))
        roundel.shutdown()
        return psutil.Process().num_fds()

    job = fresh_ranks("aabbcc")
    assert job.run(connections)[1::2] == [2] * 3  # The store and the leader.
    assert job.run(work) == job.run(work)


@pytest.mark.parametrize("spare", [0, 2, 5, 9])
def test_too_few_descriptors_are_blamed_on_ulimit(fresh_ranks, spare):
    def work(rank):
        if rank == 0:
            limit = psutil.Process().num_fds() + spare
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        roundel.init()

    job = fresh_ranks("abc", init=False)
    job.start(work, pass_rank=True)
    text = str(job.collect([0], timeout=20)[0].error)
    assert "ulimit -n" in text and "firewall" not in text


def test_two_jobs_of_one_process_may_be_given_the_same_port(fresh_ranks):
    """A job on one host gives its port back once it has started."""

    def work(rank):
        real, ports = socket.create_server, []

        def reusing_the_port(address, **options):
            if rank == 0 or options["family"] != socket.AF_INET:
                return real(address, **options)
            server = real((address[0], ports[0] if ports else 0), **options)
            ports.append(server.getsockname()[1])
            return server

        socket.create_server = reusing_the_port
        roundel.init()
        with default_group("roundel"):
            torch.distributed.all_reduce(total := torch.tensor(rank + 1))
        return total.item(), len(ports), len(set(ports))

    assert fresh_ranks(2, init=False).run(work, pass_rank=True) == [(3, 0, 0), (3, 2, 1)]


def test_a_low_soft_limit_is_raised(fresh_ranks):
    def work():
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 4, hard))
        roundel.init()

    fresh_ranks("ab", init=False).run(work)
