"""Names, threads, mismatches, process sets, join and shutdown."""

import gc
import os
import random
import threading
import time
import weakref

import pytest
import torch

import roundel
from roundel._collectives import start
from tests.support.collectives import DTYPES, assert_same, meaningful, reduced, sample
from tests.support.launcher import wait_until


def random_operation(seed, rank, size):
    """How to start one operation on this rank, and what it must give."""
    choice = random.Random(seed)
    dtype, rows = choice.choice(DTYPES), choice.choice([0, 1, 2, 7, 31, 64, 97])
    kind = choice.choice(
        ["allreduce"] * 4 + ["reducescatter", "allgather", "broadcast", "alltoall"]
    )
    lengths = [choice.randrange(rows + 1) if kind == "allgather" else rows for _ in range(size)]
    if kind == "alltoall":
        lengths = [rows * size] * size
    inputs = [sample(r, (lengths[r], 3), dtype, seed) for r in range(size)]
    options = {}
    if kind in ("allreduce", "reducescatter"):
        ops = [op for op in ("average", "sum", "min", "max", "product") if meaningful(op, dtype)]
        options["op"] = choice.choice(ops)
        expected = reduced(inputs, options["op"])
        expected = expected if kind == "allreduce" else expected.tensor_split(size)[rank]
    elif kind == "broadcast":
        options["root_rank"] = choice.randrange(size)
        expected = inputs[options["root_rank"]]
    else:
        expected = torch.cat(
            [x if kind == "allgather" else x.tensor_split(size)[rank] for x in inputs]
        )
    verb = getattr(roundel, f"{kind}_async")
    return lambda: verb(inputs[rank], name=f"op{seed}", **options), expected


@pytest.mark.parametrize("seed", [1, 2])
def test_random_operations_in_random_orders_from_several_threads(anywhere, seed):
    def work():
        rank, size = roundel.rank(), roundel.size()
        own = random.Random(seed * 100 + rank)
        operations = [random_operation(seed * 1000 + i, rank, size) for i in range(48)]
        own.shuffle(operations)
        results = []

        def run(share):
            started = []
            for begin, expected in share:
                started.append((begin(), expected))
                time.sleep(own.choice([0, 0, 0, 0.001]))
            own.shuffle(started)
            results.extend((handle.wait(), expected) for handle, expected in started)

        threads = [threading.Thread(target=run, args=[operations[i::3]]) for i in range(3)]
        for thread in threads:
            thread.start()
        for i in range(10):  # Blocking calls in between, which skip the queue when they can.
            assert roundel.allreduce(torch.tensor(i + rank), op="max") == i + size - 1
        for thread in threads:
            thread.join()
        assert len(results) == 48
        for result, expected in results:
            assert_same(result, expected)

    anywhere.run(work)


def test_blocking_calls_cross_between_threads(trio):
    def work():
        rank, results = roundel.rank(), {}

        def reduce(name, delay):
            time.sleep(delay)
            results[name] = roundel.allreduce(torch.tensor(ord(name) + rank), name=name).item()

        thread = threading.Thread(target=reduce, args=["ab"[rank % 2], 0.05])
        thread.start()
        reduce("ba"[rank % 2], 0)
        thread.join()
        return results

    assert trio.run(work) == [{"a": 98, "b": 99}] * 3


def test_an_async_operation_finishes_with_nobody_waiting(trio):
    def work():
        handle = roundel.allreduce_async(torch.ones(3), op="sum")
        while not roundel.poll(handle):
            time.sleep(0.001)
        return roundel.synchronize(handle).tolist(), handle.wait() is handle.wait()

    assert trio.run(work) == [([3, 3, 3], True)] * 3


def test_queued_operations_fuse_unless_told_not_to(ranks):
    def work():
        engine, passes = roundel.global_process_set._engine, []
        run = engine.executor.run
        engine.executor.run = lambda batch: (passes.append(len(batch)), run(batch))
        handles = [start.allreduce([torch.ones(5)], blocking=True) for _ in range(20)]
        assert all(handle.wait()[0].tolist() == [1] * 5 for handle in handles)
        return passes

    assert ranks(2).run(work)[0] == [20]
    assert ranks(2, fusion_threshold=0).run(work)[0] == [1] * 20


def test_a_name_is_in_flight_until_its_caller_has_seen_it_finish(trio):
    def work():
        x = torch.ones(1)
        handle = roundel.allreduce_async(x, name="w")
        time.sleep(0.05)
        with pytest.raises(ValueError, match='allreduce "w" is still in flight'):
            roundel.allreduce(x, name="w")
        roundel.broadcast(x, name="w")  # Another kind, and a later blocking call.
        roundel.allreduce_async(x, name="w").wait()
        return roundel.allreduce(x, name="w").item(), handle.wait().item()

    assert trio.run(work) == [(1, 1)] * 3


def f32(n):
    return torch.zeros(n)


@pytest.mark.parametrize(
    ("call", "lines"),
    [
        (
            lambda odd: roundel.allreduce(f32(10 + 2 * odd), name="w"),
            ['allreduce "w" has different shapes', "ranks 0, 2: (10,)", "rank 1:     (12,)"],
        ),
        (lambda odd: roundel.allreduce(f32(5_000_000 if odd else 1)), ["(5000000,)", "(1,)"]),
        (lambda odd: roundel.allreduce(f32((2, 3) if odd else (3, 2))), ["(2, 3)", "(3, 2)"]),
        (
            lambda odd: roundel.allreduce(f32(4).bfloat16() if odd else f32(4)),
            ["dtypes", "bfloat16", "float32"],
        ),
        (lambda odd: roundel.allreduce(f32(4), op=int(odd)), ["ops", "average", "sum"]),
        (lambda odd: roundel.allreduce(f32(4), prescale_factor=1 + odd), ["prescale", "2.0"]),
        (lambda odd: roundel.broadcast(f32(4), int(odd), name="b"), ['"b"', "root ranks"]),
        (lambda odd: roundel.broadcast_object(1, int(odd)), ["root_rank"]),
        (lambda odd: roundel.allgather(f32((1, 2 + odd))), ["(*, 2)", "(*, 3)"]),
        (lambda odd: roundel.grouped_allreduce([f32(1)] * (1 + odd)), ["numbers of tensors"]),
        (lambda odd: roundel.grouped_allreduce([f32(1), f32(1 + odd)]), ["in tensor 1"]),
        (lambda odd: roundel.barrier() if odd else roundel.allreduce(f32(1)), ["kinds", "barrier"]),
        (lambda odd: roundel.add_process_set([0, 1 + odd]), ["process sets", "[0, 2]"]),
    ],
)
def test_a_mismatch_is_one_error_on_every_rank_and_the_job_goes_on(trio, call, lines):
    def work():
        with pytest.raises(roundel.MismatchError) as caught:
            call(roundel.rank() == 1)
        assert roundel.allreduce(torch.tensor(roundel.rank()), op="sum") == 3
        return str(caught.value)

    (message,) = set(trio.run(work))
    assert all(line in message for line in lines), message


def test_a_mismatch_in_place_leaves_the_tensor_alone(ranks):
    def work():
        own = torch.full((100_000 + roundel.rank(),), 1.0 + roundel.rank())
        with pytest.raises(roundel.MismatchError):
            roundel.allreduce_(own)
        return own.unique().tolist()

    assert ranks(2).run(work) == [[1], [2]]


@pytest.mark.parametrize("layout", [4, "aabb", "abab"])
def test_process_sets(ranks, layout):
    def work():
        rank = roundel.rank()
        odd, high = roundel.add_process_set([3, 1]), roundel.add_process_set(range(1, 4))
        assert (odd.ranks, odd.size(), odd.process_set_id, high.process_set_id) == ([1, 3], 2, 1, 2)
        own = torch.tensor([float(rank)])
        if odd.included():
            assert odd.rank() == rank // 2
            assert roundel.allreduce(own, process_set=odd) == 2
            assert roundel.broadcast(own, 3, process_set=odd) == 3
        else:
            with pytest.raises(ValueError, match=f"rank {rank} is not in the process set"):
                roundel.allreduce(own, process_set=odd)
        if high.included():
            assert roundel.allgather(own, process_set=high).tolist() == [1, 2, 3]
        assert roundel.allreduce(own, op="sum") == 6  # Unnamed calls are counted by set.
        for bad in ([1, 3], [0, 4], [2, 2], []):
            with pytest.raises(ValueError, match="add_process_set"):
                roundel.add_process_set(bad)
        assert roundel.remove_process_set(odd) and not roundel.remove_process_set(odd)
        assert not roundel.remove_process_set(roundel.global_process_set)
        assert roundel.add_process_set([0]).process_set_id == 1

    ranks(layout).run(work)


def test_topology_of_unequal_hosts(ranks):
    def work():
        return (
            roundel.local_rank(),
            roundel.local_size(),
            roundel.cross_rank(),
            roundel.cross_size(),
        )

    assert ranks("abaa").run(work) == [(0, 3, 0, 2), (0, 1, 1, 2), (1, 3, 0, 1), (2, 3, 0, 1)]


def test_join_leaves_joined_ranks_out_of_every_op(trio):
    def work():
        rank, seen = roundel.rank(), []
        for _ in range([1, 2, 0][rank]):
            own = torch.tensor([3.0 + 2 * rank])
            ops = ("average", "sum", "min", "product")
            seen.append([roundel.allreduce(own, op=op).item() for op in ops])
            assert roundel.allreduce(-own.int(), op="max") < 0
            assert start.allreduce([own], under_join="all").wait()[0] < 3
            with pytest.raises(roundel.MismatchError, match="in join"):
                roundel.broadcast(own, 0)
            assert len(start.allgather([own], skip_joined=True).wait()[0][0]) < 3
            roundel.barrier()
        last = roundel.join()
        return seen, last, roundel.allreduce(torch.tensor(rank), op="sum").item()

    both, single = [4, 8, 3, 15], [5, 5, 5, 5]
    assert trio.run(work) == [([both], 1, 3), ([both, single], 1, 3), ([], 1, 3)]


def test_shutdown_finishes_what_all_have_queued_and_fails_the_rest_by_name(trio):
    def work():
        rank = roundel.rank()
        time.sleep(0.1 * rank)
        shared = [roundel.allreduce_async(torch.ones(300_000), op="sum", name=n) for n in "ab"]
        lonely = roundel.allreduce_async(torch.ones(1), name=f"only{rank}")
        roundel.shutdown()
        assert all(handle.done() and handle.wait()[-1] == 3 for handle in shared)
        with pytest.raises(roundel.PeerLostError, match=f'"only{rank}".*shut down'):
            lonely.wait()

    trio.run(work)


def test_init_again_after_shutdown_leaks_nothing(trio):
    def work():
        def held():
            gc.collect()
            with open("/proc/self/maps") as maps:
                segments = maps.read().count("memfd:roundel")
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments

        counts = []
        for cycle in range(8):
            roundel.init()  # Harmless while the job runs.
            assert roundel.allreduce_async(torch.tensor(cycle), op="sum").wait() == 3 * cycle
            roundel.shutdown()
            assert not roundel.is_initialized()
            for call in (roundel.rank, roundel.barrier):
                with pytest.raises(roundel.NotInitializedError, match=r"init\(\)"):
                    call()
            counts.append(held())
            roundel.init()
        assert counts[-1][2] == 0
        assert all(last <= early + 1 for last, early in zip(counts[-1], counts[1], strict=True))

    trio.run(work)


def test_a_forked_child_neither_disturbs_nor_inherits_the_job(trio):
    class Probe(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with pytest.raises(roundel.NotInitializedError, match="child of a rank"):
                roundel.allreduce(torch.ones(1))
            roundel.init()
            roundel.shutdown()
            return roundel.rank()

    def work():
        handle = roundel.allreduce_async(torch.ones(1), op="sum", name="across the fork")
        loader = torch.utils.data.DataLoader(Probe(), num_workers=1, multiprocessing_context="fork")
        return [roundel.allreduce(batch, op="sum").item() for batch in loader], handle.wait().item()

    assert trio.run(work) == [([3] * 4, 3)] * 3


def test_the_background_thread_keeps_no_tensor_of_a_finished_operation(ranks):
    def work():
        handle = roundel.allreduce_async_(tensor := torch.ones(1_000_003))
        storage = weakref.ref(tensor.untyped_storage())
        wait_until(handle.done)
        del handle, tensor
        wait_until(lambda: storage() is None, 10)

    ranks(2).run(work)


def test_an_operations_memory_does_not_wait_for_the_rest_of_its_round(ranks):
    def is_held(large):
        roundel.barrier()
        first = roundel.allreduce_async_(small := torch.ones(100_003), op="max")
        second = roundel.allreduce_async_(large)
        storage = weakref.ref(small.untyped_storage())
        while not first.done():
            time.sleep(0)
        del first, small
        held = storage() is not None and not second.done()
        second.wait()
        return held

    def work():
        large = torch.ones(4_000_003)
        return sum(is_held(large) for _ in range(20))

    # The background thread may lose its core just before it lets go of an operation.
    assert max(ranks("ab").run(work)) <= 2
