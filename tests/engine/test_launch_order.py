"""All ranks launch their GPU operations in orders that fit one total order.

There is no GPU here. An operation whose name begins with "gpu" is sent the GPU's way, where its
launch is recorded and the host's transport then carries it out.
"""

import contextlib
import graphlib
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import roundel
from roundel._engine import executor, launch_order
from roundel._engine.cuda.stream import CommunicationStream
from roundel._engine.engine import Engine
from roundel._job.lifecycle import current_job
from tests.support.c10d import default_group
from tests.support.ranks import Ended

TRIANGLE = [0, 1], [1, 2], [0, 2]


@contextlib.contextmanager
def recorded_launches(before=lambda name: None, on_gpu=lambda r: str(r.name).startswith("gpu")):
    launches, submit = [], Engine.submit

    def run(comm_stream, batch, host, work):
        before(batch[0].name)
        launches.extend(request.name or request.label for request in batch)
        work(host)

    def submit_indirect(engine, request, **options):
        if on_gpu(request):
            request.direct = None
        submit(engine, request, **options)

    with (
        mock.patch.object(CommunicationStream, "run", run),
        mock.patch.object(Engine, "submit", submit_indirect),
        mock.patch.object(executor, "_ON_GPU", on_gpu),
    ):
        yield launches


def assert_one_order(orders):
    sorter = graphlib.TopologicalSorter()
    for order in orders:
        for earlier, later in itertools.pairwise(order):
            sorter.add(later, earlier)
    sorter.prepare()  # It raises if there is a cycle.


def start(name, process_set=roundel.global_process_set):
    x = torch.full((3,), 2 ** roundel.rank())
    return roundel.allreduce_async(x, op="sum", name=name, process_set=process_set)


def submit_shuffled(sets, steps, seed):
    """Each step's operations are the same on all ranks. Their order, threads and pace are not."""
    common, own = random.Random(seed), random.Random(f"{seed} {roundel.rank()}")

    def call(name, process_set, pause):
        time.sleep(pause)
        return start(name, process_set), sum(2**rank for rank in process_set.ranks)

    with ThreadPoolExecutor(3) as pool:
        for step in range(steps):
            chosen = common.sample(sets, common.choice([1, 1, 1, len(sets)]))
            calls = [
                (f"{common.choice(['gpu', 'gpu', 'cpu'])} {step} {s.ranks} {i}", s)
                for s in chosen
                for i in range(3)
            ]
            own.shuffle(calls)
            futures = [
                pool.submit(call, name, s, own.choice([0, 0, 0.001]))
                for name, s in calls
                if roundel.rank() in s.ranks
            ]
            for handle, total in [future.result() for future in futures]:
                assert handle.wait().tolist() == [total] * 3


def add_sets(members):
    return [roundel.add_process_set(ranks) for ranks in members]


@pytest.mark.parametrize("launches_alone", [1, 256], ids=["often exclusive", "seldom exclusive"])
def test_overlapping_sets_launch_in_one_order(trio, launches_alone):
    def work():
        sets = [*add_sets(TRIANGLE), roundel.global_process_set]
        with (
            mock.patch.object(launch_order, "LAUNCHES_ALONE", launches_alone),
            recorded_launches() as launches,
        ):
            submit_shuffled(sets, 40, seed=launches_alone)
        return launches

    orders = trio.run(work, timeout=60)
    assert min(map(len, orders)) > 50
    assert_one_order(orders)


def test_the_back_end_shares_the_order(ranks):
    def work():
        def on_gpu(request):
            return request.spec.kind == "allreduce"

        def through_back_end(_):
            return torch.distributed.all_reduce(torch.ones(3), async_op=True)

        with default_group("roundel"), recorded_launches(on_gpu=on_gpu) as launches:
            for step in range(40):
                calls = [through_back_end, start][:: 1 if roundel.rank() else -1]
                for handle in [call(f"gpu {step}") for call in calls]:
                    handle.wait()
        return launches

    first, second = ranks(2).run(work, timeout=60)
    assert len(first) == 80
    assert first == second


def become_exclusive(process_set=roundel.global_process_set):
    for _ in range(launch_order.LAUNCHES_ALONE):
        start("gpu alone", process_set).wait()


def test_a_group_that_is_alone_exchanges_no_timestamps(ranks):
    def work():
        host = current_job("test").world.executor.host
        with recorded_launches():
            become_exclusive()
            with mock.patch.object(host, "exchange", side_effect=AssertionError):
                return start("gpu").wait().tolist()

    assert ranks(2).run(work) == [[3] * 3] * 2


def test_a_late_member_of_the_exclusive_set_holds_up_no_other(trio):
    def work():
        rank, (a, b, c) = roundel.rank(), add_sets(TRIANGLE)
        with recorded_launches() as launches:
            if rank < 2:
                become_exclusive(a)
            launches.clear()
            if rank == 0:
                early = start("gpu a", a)
                time.sleep(0.05)  # Its round has begun, and waits for rank 1.
            if rank != 1:
                start("gpu c", c).wait()
            if rank != 0:
                start("cpu b", b).wait()
            if rank < 2:
                (early if rank == 0 else start("gpu a", a)).wait()
        return launches

    assert trio.run(work, timeout=20) == [["gpu c", "gpu a"], ["gpu a"], ["gpu c"]]


def test_a_second_set_waits_for_a_launch_that_has_no_timestamp(ranks):
    def work():
        rank, pair, agreed = roundel.rank(), roundel.add_process_set([0, 1]), threading.Event()

        def dawdle(name):
            if name == "gpu first":
                agreed.set()
                time.sleep(0.1 * rank)

        with recorded_launches(dawdle) as launches:
            become_exclusive()
            first = start("gpu first")
            agreed.wait()
            if rank < 2:
                start("gpu second", pair).wait()
            first.wait()
        return launches[-2:]

    assert ranks(3).run(work, timeout=20)[:2] == [["gpu first", "gpu second"]] * 2


def test_a_rank_in_join_takes_its_turns(ranks):
    def work():
        rank, pair = roundel.rank(), roundel.add_process_set([0, 1])
        with recorded_launches() as launches, ThreadPoolExecutor(1) as pool:
            joined = pool.submit(roundel.join) if rank == 0 else None
            for step in range(40):
                handles = [start(f"gpu all {step}")] if rank else []
                handles += [start(f"gpu pair {step}", pair)] if rank < 2 else []
                for handle in handles:
                    handle.wait()
            joined.result() if joined else roundel.join()
        return launches

    orders = ranks(3).run(work, timeout=60)
    assert list(map(len, orders)) == [80, 80, 40]
    assert_one_order(orders)


@pytest.mark.parametrize("fatal", [1, 9])
def test_a_rank_killed_in_its_turn_releases_the_others(fresh_ranks, fatal):
    def work():
        rank, sets, count = roundel.rank(), add_sets(TRIANGLE), itertools.count(1)

        def die(name):
            if rank == 2 and next(count) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        with recorded_launches(die) as launches:
            with pytest.raises(roundel.PeerLostError, match="rank 2"):
                for step in range(10):
                    own = [s for s in sets if rank in s.ranks]
                    for handle in [start(f"gpu {step} {s.ranks}", s) for s in own]:
                        handle.wait()
            assert start("gpu last", sets[0]).wait().tolist() == [3] * 3
        return launches

    *orders, killed = fresh_ranks(3).attempt(work, timeout=30)
    assert killed == Ended(-signal.SIGKILL)
    assert all(isinstance(order, list) for order in orders), orders
    assert_one_order(orders)
