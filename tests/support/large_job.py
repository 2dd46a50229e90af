"""A job of many real ranks, forked, on pretended hosts of eight."""

import os
import signal
import time
from statistics import median_low

import psutil
import torch

import roundel
from tests.support.ranks import Pool, Raised


def _sockets():
    return sum(c.status == psutil.CONN_ESTABLISHED for c in psutil.Process().net_connections("tcp"))


def _reduce():
    values = torch.arange(1001.0)
    total = roundel.allreduce(values + roundel.rank(), op="sum")
    size = roundel.size()
    assert torch.equal(total, values * size + size * (size - 1) // 2)


def _deadlock():
    roundel.barrier(name="odd one out" if roundel.rank() == 77 % roundel.size() else "the rest")


def _kill(victim):
    if roundel.rank() == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    _reduce()


def exercise(size):
    """Start, reduce, deadlock, start again and kill a leader. Returns what was measured."""
    pool, figures = Pool(), {}

    def timed(name, call, *arguments):
        began = time.monotonic()
        result = call(*arguments)
        figures[f"{name}, s"] = round(time.monotonic() - began, 2)
        return result

    def assert_all_raised(outcomes, kind, words):
        for outcome in outcomes:
            assert isinstance(outcome, Raised) and type(outcome.error) is kind, outcome
            assert words in str(outcome.error), outcome.error

    try:
        job = pool.job([f"node{rank // 8}" for rank in range(size)], init=False)
        timed("init()", job.run, roundel.init)
        timed("first allreduce", job.run, _reduce)
        timed("second allreduce", job.run, _reduce)
        sockets = job.run(_sockets)
        figures["TCP connections of a leader, median"] = median_low(sockets[::8])
        figures["TCP connections of another rank, median"] = median_low(
            count for rank, count in enumerate(sockets) if rank % 8
        )
        figures["TCP connections of any rank, most"] = max(sockets)
        outcomes = timed("deadlock named on all ranks", job.attempt, _deadlock)
        assert_all_raised(outcomes, roundel.DeadlockError, f"rank {77 % size}: ")
        timed("shutdown()", job.run, roundel.shutdown)
        job.run(roundel.init)
        outcomes = timed("killed leader named on all ranks", job.attempt, _kill, 8)
        del outcomes[8]
        assert_all_raised(outcomes, roundel.PeerLostError, "rank 8 (on node1) was killed")
    finally:
        pool.close()
    return figures
