"""Dead, frozen, slow and deadlocked ranks, on one host and across hosts.

Time limits here are loose enough for a loaded machine; they tell an error from a hang.
"""

import ctypes
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

import roundel
from roundel._job import lifecycle
from tests.support.logs import warnings_of
from tests.support.ranks import Ended, Raised


@pytest.fixture(params=[3, "aab", "abc"], ids=["host", "hosts", "spread"])
def three(request, fresh_ranks):
    return lambda **settings: fresh_ranks(request.param, **settings)


def message(outcome, kind):
    assert isinstance(outcome, Raised) and type(outcome.error) is kind, outcome
    return str(outcome.error)


def raise_and_exit():
    lifecycle.leave("raised ValueError: bad batch")
    os._exit(1)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(3), "exited with status 3"),
        (raise_and_exit, "raised ValueError: bad batch"),
        (roundel.shutdown, "shut down without making this call"),
    ],
    ids=["killed", "exits", "raises", "finishes"],
)
def test_a_lost_rank_is_named_with_how_it_ended(three, end, words):
    def work():
        if roundel.rank() == 1:
            return end()
        try:
            roundel.allreduce(torch.ones(5), name="loss")
        finally:
            roundel.shutdown()  # Whoever raises first must not be blamed by the other.

    first, _, last = three().attempt(work, timeout=20)
    for outcome in (first, last):
        text = message(outcome, roundel.PeerLostError)
        assert text.startswith('allreduce "loss" cannot complete: rank 1 ') and words in text


def test_a_waiting_rank_hears_of_a_death_while_it_waits_for_another(three):
    def work():
        if roundel.rank() == 1:
            os._exit(9)
        if roundel.rank() == 2:
            time.sleep(60)
        roundel.barrier()

    job = three()
    job.start(work)
    assert "rank 1" in message(job.collect([0], timeout=20)[0], roundel.PeerLostError)


def test_a_kill_in_mid_transfer_never_gives_a_partial_result(three):
    def work():
        if roundel.rank() == 2:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
        ones = torch.ones(4_000_000)
        while True:
            total = roundel.allreduce(ones, op="sum", name="big")
            assert total[::997].eq(3).all()

    first, second, killed = three().attempt(work, timeout=30)
    assert killed == Ended(-signal.SIGKILL)
    for outcome in (first, second):
        assert '"big" cannot complete: rank 2' in message(outcome, roundel.PeerLostError)


def test_a_death_is_seen_although_a_forked_child_lives_on(fresh_ranks):
    def work():
        if roundel.rank() == 1:
            if not os.fork():
                time.sleep(10)
            os._exit(1)
        roundel.barrier()

    job = fresh_ranks(2)
    job.start(work)
    assert "rank 1" in message(job.collect([0], timeout=8)[0], roundel.PeerLostError)


def test_a_set_outlives_a_rank_that_is_not_in_it(three):
    def work():
        pair = roundel.add_process_set([0, 2])
        if not pair.included():
            os._exit(0)
        with pytest.raises(roundel.PeerLostError):
            roundel.barrier()
        return roundel.allreduce(torch.ones(1), op="sum", process_set=pair).item()

    assert three().attempt(work, timeout=20) == [2, Ended(0), 2]


def test_a_rank_that_ends_before_init_is_named(fresh_ranks):
    outcomes = fresh_ranks(2, init=False).attempt(
        lambda rank: os._exit(2) if rank else roundel.init(), pass_rank=True, timeout=20
    )
    assert "rank 1 exited with status 2" in message(outcomes[0], roundel.PeerLostError)


def test_a_rank_that_never_arrives_is_named(fresh_ranks):
    job = fresh_ranks(3, init=False, start_timeout=0.5)
    outcomes = job.attempt(lambda rank: rank == 1 or roundel.init(), pass_rank=True)
    assert "rank 1 did not reach init()" in message(outcomes[0], roundel.StartupError)


def test_a_frozen_rank_is_named_after_the_peer_timeout(three):
    def work():
        if roundel.rank() == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            roundel.allreduce(torch.ones(5), name="loss")
        finally:
            roundel.shutdown()

    job = three(peer_timeout=1)
    job.start(work)
    for outcome in job.collect([0, 1], timeout=20):
        text = message(outcome, roundel.PeerLostError)
        assert "rank 2" in text and "no sign of life for 1 s" in text


def test_suspending_the_whole_job_is_no_fault(fresh_ranks):
    def work():
        for _ in range(30):
            time.sleep(0.02 * roundel.rank())
            roundel.barrier()
        return "done"

    job = fresh_ranks("aab", peer_timeout=2)
    job.start(work)
    for number, pause in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0)):
        for worker in job.workers:
            os.kill(worker.process.pid, number)
        time.sleep(pause)
    assert job.collect() == ["done"] * 3


@pytest.mark.parametrize(
    ("layout", "holds_the_gil"),
    [(2, True), ("ab", True), ("ab", False), pytest.param(2, False, marks=pytest.mark.long)],
)
def test_a_slow_rank_gets_a_warning_with_its_stack_and_no_error(fresh_ranks, layout, holds_the_gil):
    def long_evaluation():
        (ctypes.PyDLL(None) if holds_the_gil else ctypes.CDLL(None)).sleep(4)

    def work():
        if roundel.rank() == 1:
            long_evaluation()
        roundel.allreduce(torch.ones(1), name="loss")

    job = fresh_ranks(layout, peer_timeout=2, stall_check_time_seconds=1.5)
    waiting, slow = job.run(warnings_of, work)
    assert not slow
    assert 'allreduce "loss" has waited' in waiting[0] and "for rank 1" in waiting[0]
    assert "long_evaluation" in waiting[0]


def test_the_stall_limit_ends_the_job_unless_checks_are_off(fresh_ranks):
    def work():
        time.sleep(2.5 * roundel.rank())
        roundel.barrier()

    for outcome in fresh_ranks(2, stall_shutdown_time_seconds=1).attempt(work):
        assert "STALL_SHUTDOWN_TIME_SECONDS" in message(outcome, roundel.DeadlockError)
    off = {"stall_check_disable": 1, "stall_check_time_seconds": 1}
    assert fresh_ranks(2, stall_shutdown_time_seconds=1, **off).run(warnings_of, work) == [[], []]


def test_a_deadlock_lists_what_each_rank_waits_for_and_where(three):
    def work():
        if roundel.rank() == 0:
            roundel.allreduce(torch.ones(1), name="validation loss")
        roundel.broadcast_async(torch.ones(1), name="weights").wait()

    for outcome in three().attempt(work, timeout=20):
        lines = message(outcome, roundel.DeadlockError).splitlines()
        assert lines[1].split()[:2] == ["rank", "0:"] and f'loss" at {__file__}:' in lines[1]
        assert lines[2].startswith('  ranks 1-2: broadcast "weights" at ')
        assert lines[2].endswith('name="weights").wait()')


def test_a_deadlock_in_backward_suggests_no_sync(fresh_ranks):
    def work():
        model = torch.nn.Linear(2, 1)
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        if roundel.rank() == 0:
            model(torch.ones(2)).backward()
        roundel.barrier()
        optimizer.step()

    for outcome in fresh_ranks(2).attempt(work, timeout=20):
        assert "optimizer.no_sync()" in message(outcome, roundel.DeadlockError)


def test_a_deadlock_across_process_sets(three):
    def work():
        pair = roundel.add_process_set([0, 1])
        roundel.barrier(process_set=pair if roundel.rank() == 0 else roundel.global_process_set)

    for outcome in three().attempt(work, timeout=20):
        assert "among ranks 0-1" in message(outcome, roundel.DeadlockError)


@pytest.mark.parametrize("daemon", [False, True])
def test_a_thread_that_is_yet_to_submit_is_no_deadlock(fresh_ranks, daemon):
    def work():
        rank = roundel.rank()

        def late():
            roundel.barrier(name="has submitted before")
            time.sleep(2.5)
            roundel.barrier(name="ba"[rank])

        thread = threading.Thread(target=late, daemon=daemon)
        thread.start()
        roundel.barrier(name="ab"[rank])
        thread.join()
        return "done"

    assert fresh_ranks(2).run(work) == ["done"] * 2


def test_a_thread_that_inherits_a_dead_ones_ident_is_still_counted(fresh_ranks):
    def work():
        rank, x = roundel.rank(), torch.ones(1)

        def late(names):
            for name in names:
                roundel.allreduce(x, name=name)
                introduced.set()
                time.sleep(2.5 * (name == "again"))

        for names in (["first"], ["again", "ba"[rank]]):
            introduced = threading.Event()
            (thread := threading.Thread(target=late, args=[names], daemon=True)).start()
            introduced.wait()
            if len(names) > 1:
                roundel.allreduce(x, name="ab"[rank])
            thread.join()

    assert fresh_ranks(2).run(work) == [None, None]


def test_a_rank_that_a_debugger_has_stopped_is_no_fault(fresh_ranks):
    def work():
        time.sleep(1)
        roundel.barrier()
        time.sleep(2.5)
        roundel.barrier()

    job, ptrace = fresh_ranks(2, peer_timeout=2), ctypes.CDLL(None).ptrace
    job.start(work)
    threads = [thread.id for thread in psutil.Process(job.workers[1].process.pid).threads()]
    for thread in threads:
        assert (
            ptrace(0x4206, thread, 0, 0) == ptrace(0x4207, thread, 0, 0) == 0
        )  # Seize, interrupt.
    time.sleep(3)
    for thread in threads:
        assert ptrace(17, thread, 0, 0) == 0  # Detach.
    assert job.collect() == [None, None]


def test_a_raise_is_told_although_a_thread_lives_on(fresh_ranks):
    def work():
        if roundel.rank() == 1:
            threading.Thread(target=time.sleep, args=[60]).start()
            sys.last_value = KeyError("label")
            threading._shutdown()  # As the interpreter does after an uncaught exception.
        roundel.barrier()

    job = fresh_ranks(2)
    job.start(work)
    assert "rank 1 raised KeyError" in message(
        job.collect([0], timeout=20)[0], roundel.PeerLostError
    )


@pytest.mark.parametrize("layout", [2, "ab"])
def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(fresh_ranks, layout):
    def work():
        if roundel.rank() == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        else:
            time.sleep(1)
        roundel.allreduce(torch.ones(1))

    interrupted, other = fresh_ranks(layout).attempt(work, timeout=20)
    message(interrupted, KeyboardInterrupt)
    who = "rank 0" if layout == 2 else "rank 0 (on a)"
    assert f"{who} raised KeyboardInterrupt" in message(other, roundel.RoundelError)


def test_timeouts_may_be_endless(fresh_ranks):
    def work():
        os.environ.update(ROUNDEL_START_TIMEOUT="inf", ROUNDEL_PEER_TIMEOUT="1e30")
        roundel.init()
        return roundel.allgather_object(roundel.rank())

    assert fresh_ranks("ab", init=False).run(work) == [[0, 1]] * 2


def test_settings_that_shape_the_protocol_must_agree(fresh_ranks):
    def work(rank):
        os.environ["HOROVOD_HIERARCHICAL_ALLREDUCE"] = str(rank)
        roundel.init()

    for outcome in fresh_ranks(2, init=False).attempt(work, pass_rank=True):
        assert "HIERARCHICAL_ALLREDUCE differs" in message(outcome, roundel.StartupError)
