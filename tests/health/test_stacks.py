"""Which threads stand in the way of proving a deadlock."""

import concurrent.futures
import functools
import gc
import multiprocessing.pool
import queue
import threading
import time
import weakref

import pytest
import torch

import roundel
from roundel._health import stacks
from tests.support.ranks import Raised


def idle_helpers():
    fork = multiprocessing.get_context("fork")
    processes = concurrent.futures.ProcessPoolExecutor(1, fork), fork.Pool(1)
    batches = iter(
        torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=fork)
    )
    next(batches)
    threads = concurrent.futures.ThreadPoolExecutor(2), multiprocessing.pool.ThreadPool(2)
    assert processes[0].submit(abs, -1).result() == processes[1].apply(abs, [-1]) == 1
    threads[0].submit(roundel.barrier).result()
    threads[1].apply(roundel.barrier)
    tasks = queue.Queue()
    threading.Thread(target=tasks.get).start()

    def close():
        tasks.put(batches)
        processes[0].shutdown()
        processes[1].terminate()

    return threads, close


def test_idle_pools_and_helpers_do_not_hide_a_deadlock(fresh_ranks):
    def work():
        (pool, _), close = idle_helpers()
        try:
            if roundel.rank():
                pool.submit(roundel.barrier, name="in a pool").result()
            roundel.barrier(name="in the main thread")
        finally:
            close()

    for outcome in fresh_ranks(2).attempt(work, timeout=30):
        assert isinstance(outcome, Raised) and type(outcome.error) is roundel.DeadlockError, outcome
        assert "in a pool" in str(outcome.error)


def test_a_daemon_thread_may_make_its_first_collective_late(ranks):
    def work():
        def late():
            time.sleep(2.2)
            roundel.barrier(name="ba"[roundel.rank()])

        (thread := threading.Thread(target=late, daemon=True)).start()
        roundel.barrier(name="ab"[roundel.rank()])
        thread.join()
        return "done"

    assert ranks(2).run(work) == ["done"] * 2


class Metrics:
    def __init__(self, pause):
        self.pause, self.combine = pause, roundel.allreduce

    def run(self):
        self.pause()
        self.publish()

    def publish(self):
        self.combine(torch.ones(1))


def test_what_a_thread_may_yet_do_is_read_from_its_stack(fresh_ranks):
    def work():
        stop, me = threading.Event(), [threading.get_ident()]
        pause, gone = functools.partial(stop.wait, 99), weakref.proxy(Metrics(None))

        def blocked_beside(start, seconds=99):
            stop.clear()
            thread = start()
            time.sleep(0.1)
            verdict = stacks.all_blocked(me, {}, seconds)
            stop.set()
            thread.join()
            return verdict

        def thread(target, *args, daemon=True):
            (started := threading.Thread(target=target, args=args, daemon=daemon)).start()
            return started

        def logs():
            pause()
            return gone, f"rank {roundel.rank()} of {roundel.size()} is alive"

        def later(function):
            pause()
            function()

        def timer():
            (started := threading.Timer(1, roundel.barrier)).daemon = True
            started.start()
            return started

        def parked_and_waker():
            thread(pause)
            return thread(stop.wait, daemon=False)

        def busy(pool):
            pool.submit(time.sleep, 0.5)
            return thread(time.sleep, 0)

        def shares():
            return roundel.broadcast_object(1)

        assert blocked_beside(lambda: thread(logs))
        assert not blocked_beside(lambda: thread(logs), seconds=1)
        assert not blocked_beside(lambda: thread(logs, daemon=False))
        assert not blocked_beside(lambda: thread(Metrics(pause).run))
        assert not blocked_beside(lambda: thread(later, shares))
        assert not blocked_beside(lambda: thread(later, functools.partial(roundel.barrier)))
        assert not blocked_beside(timer)
        assert blocked_beside(lambda: thread(stop.wait, daemon=False))
        assert not blocked_beside(parked_and_waker)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert not blocked_beside(lambda: busy(pool))

    fresh_ranks(1).run(work)


@pytest.mark.long
def test_a_daemon_thread_that_only_logs_delays_the_error(fresh_ranks):
    def work():
        def heartbeat():
            while True:
                time.sleep(0.1)

        threading.Thread(target=heartbeat, daemon=True).start()
        roundel.barrier(name="ab"[roundel.rank()])

    for outcome in fresh_ranks(2).attempt(work, timeout=30):
        assert type(outcome.error) is roundel.DeadlockError


def test_collecting_garbage_while_the_stacks_are_read_hides_no_deadlock(fresh_ranks):
    def work():
        gc.callbacks.append(lambda *_: threading.local())  # Freeing it locks the list of threads.
        gc.set_threshold(1, 10**6, 10**6)
        with pytest.raises(roundel.DeadlockError):
            roundel.barrier(name=f"only on rank {roundel.rank()}")
        return gc.isenabled()

    assert fresh_ranks(2).run(work, timeout=20) == [True, True]
