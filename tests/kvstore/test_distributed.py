"""Stores that span ranks."""

import random
import threading

import numpy as np
import pytest
import torch

import horovod.torch as hvd
import roundel
from roundel import kvstore
from roundel._job.lifecycle import current_job


def pulled(store, key, *shape):
    store.pull(key, out := torch.empty(shape))
    return out.tolist()


def with_sgd(kind="dist_sync", wrap=lambda optimizer: optimizer, **options):
    store = kvstore.create(kind, **options)
    store.init("w", torch.full([1], float(roundel.rank())))
    store.set_optimizer(optimizer := wrap(torch.optim.SGD(store.parameters(), lr=1)))
    return store, optimizer


@pytest.mark.parametrize("layout", [1, 3, "aab"])
@pytest.mark.parametrize("kind", ["dist_sync", "Dist_Device_Sync"])
def test_rank_0_starts_and_every_device_counts_once(ranks, layout, kind):
    base = np.arange(1, 102)

    def work():
        store, rank = kvstore.create(kind), roundel.rank()
        assert (store.rank, store.num_workers) == (rank, roundel.size())
        store.broadcast(7, base + rank, first := np.empty(101))
        # Rank r has r + 1 devices, and each device has a bit of its own.
        parts = [base << (rank * (rank + 1) // 2 + device) for device in range(rank + 1)]
        store.push(7, parts)
        for part in parts:
            part[:] = 0
        store.barrier()
        return first, pulled(store, 7, 101)

    results = ranks(layout, slot_bytes=64).run(work)
    for first, total in results:
        assert (first == base).all()
        assert total == (base * (1 if len(results) == 1 else 63)).tolist()


def test_pushpull_only_reads_its_value(ranks):
    def work():
        store, _ = with_sgd()
        store.set_optimizer(torch.optim.SGD(store.parameters(), lr=1), rescale_grad=4)
        store.pushpull("w", value := torch.ones(1), out := torch.empty(1))
        return value, out

    assert ranks(2).run(work) == [(1, -8)] * 2


def test_an_unlaunched_script_is_one_worker():
    try:
        assert kvstore.create("dist_sync").num_workers == 1
    finally:
        roundel.shutdown()


@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_order_group_and_pull_as_they_like(ranks, seed):
    def work():
        choose, rank = random.Random(10 * seed + roundel.rank()), roundel.rank()
        store, other = kvstore.create("dist_sync"), kvstore.create("dist_sync")
        store.init(range(9), [torch.zeros(key) for key in range(9)])
        other.init(0, torch.zeros(1))
        store.set_updater(lambda key, summed, stored: stored.mul_(2).add_(summed))
        for step in range(4):
            keys, cut = choose.sample(range(9), 9), choose.randrange(9)
            for some in (keys[:cut], keys[cut:]):
                values = [torch.full([key], key + step + rank) for key in some]
                store.push(some, values, priority=choose.randrange(3))
            other.push(0, torch.ones(1))
            for key in choose.sample(range(9), 3):
                pulled(store, key, key)
        return [pulled(store, key, key) for key in range(9)], pulled(other, 0, 1)

    expected = [[sum(3 * (k + s + 1) << 3 - s for s in range(4))] * k for k in range(9)]
    assert ranks(3).run(work) == [(expected, [3])] * 3


def test_pushes_return_at_once_and_fuse(ranks):
    def work():
        store, passes, pushed = kvstore.create("dist_sync"), [], threading.Event()
        store.init(range(20), [torch.zeros(3)] * 20)
        executor = current_job("").world.executor
        run = executor.run

        def slow_link(batch):
            pushed.wait()
            passes.append(len(batch))
            run(batch)

        executor.run = slow_link
        for key in range(20):
            store.push(key, torch.ones(3))
        pushed.set()
        store.wait()
        return [value.tolist() for value in store.parameters()], passes

    for values, passes in ranks("ab").run(work):  # On one host, a lone push skips the executor.
        assert values == [[2] * 3] * 20
        assert sum(passes) == 20 and len(passes) <= 2


def test_threads_push_and_pull_their_own_keys(ranks):
    def work():
        store, values = kvstore.create("dist_sync"), [torch.ones(1) for _ in range(3)]
        store.init(range(3), values)

        def loop(key):
            for _ in range(10):
                store.pushpull(key, values[key])

        threads = [threading.Thread(target=loop, args=[key]) for key in range(3)]
        for thread in threads[:: 1 if roundel.rank() else -1]:
            thread.start()
        for thread in threads:
            thread.join()
        return values

    assert ranks(2).run(work) == [[1024] * 3] * 2


def test_an_update_uses_the_options_of_its_push(ranks):
    def work():
        store, optimizer = with_sgd()
        store.push("w", torch.ones(1))
        optimizer.param_groups[0]["lr"] = 10
        first = pulled(store, "w", 1)
        store.push("w", torch.ones(1))
        return first, pulled(store, "w", 1)

    assert ranks(2).run(work) == [([-2], [-22])] * 2


def test_half_values_do_not_overflow_on_the_way(ranks):
    def work():
        store = kvstore.create("dist_sync_device")
        store.init(0, weight := torch.zeros(1, dtype=torch.float16))
        store.set_optimizer(torch.optim.SGD(store.parameters(), lr=1), rescale_grad=1 / 4)
        store.pushpull(0, [torch.full_like(weight, 60000)] * 2, weight)
        return weight

    assert ranks("ab").run(work) == [-60000] * 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_row_sparse_training(ranks, wrapped):
    def work():
        store = kvstore.create("device" if wrapped else "dist_sync")
        store.init("table", torch.ones(5, 1))
        optimizer = torch.optim.SGD(store.parameters(), lr=1, weight_decay=0.5)
        store.set_optimizer(
            roundel.DistributedOptimizer(optimizer, op="sum") if wrapped else optimizer
        )
        table = torch.nn.Embedding(5, 1, sparse=True)
        table(torch.tensor([[0, 2, 2], [2, 3], []][roundel.rank()], dtype=int)).sum().backward()
        store.push("table", table.weight.grad)
        store.row_sparse_pull("table", table.weight, row_ids=range(4))
        return table.weight.view(-1).tolist()

    assert ranks(3).run(work) == [[-0.5, 1, -2.5, -0.5, 0]] * 3


@pytest.mark.parametrize("horovod", [False, True])
def test_a_distributed_optimizer_makes_a_device_store_span_the_ranks(ranks, horovod):
    def work():
        store, optimizer = with_sgd("device", (hvd if horovod else roundel).DistributedOptimizer)
        store.init("later", torch.tensor([roundel.rank() + 5.0]))
        optimizer.add_param_group({"params": store.parameters("later"), "lr": 1})
        for key in ["w", "later"][:: 1 if roundel.rank() else -1]:
            store.push(key, [torch.tensor([roundel.rank() + 1.0])] * 2)
        return pulled(store, "w", 1), pulled(store, "later", 1), store.num_workers

    assert ranks(2).run(work) == [([-3], [2], 1)] * 2


def test_only_one_place_reduces(ranks):
    def work():
        with pytest.raises(ValueError, match="would reduce that sum again"):
            with_sgd("dist_sync", roundel.DistributedOptimizer)
        with pytest.raises(ValueError, match="without Adasum and backward_passes_per_step"):
            with_sgd(
                "device", lambda o: roundel.DistributedOptimizer(o, backward_passes_per_step=2)
            )

    ranks(2).run(work)


def test_a_process_set(ranks):
    def work():
        pair = roundel.add_process_set([1, 2])
        if pair.included():
            store, _ = with_sgd(process_set=pair)
            store.push("w", torch.ones(1))
            return store.rank, store.num_workers, pulled(store, "w", 1)

    assert ranks(3).run(work) == [None, (0, 2, [-1]), (1, 2, [-1])]


def test_ranks_that_disagree_are_told_how(ranks):
    def work():
        rank = roundel.rank()
        store, optimizer = with_sgd()
        with pytest.raises(roundel.MismatchError, match=r"different shapes .* in .key 'b'"):
            store.init(["a", "b"], [torch.zeros(1), torch.zeros(rank)])
        with pytest.raises(roundel.MismatchError, match=r"key 'a'.*\n.*key 'b'"):
            store.init("ab"[rank], torch.zeros(1))
        assert [key for key, _ in store.named_parameters()] == ["w"]

        optimizer.param_groups[0]["lr"] = 1 + rank
        store.push("w", torch.ones(1))
        with pytest.raises(roundel.MismatchError, match=r"key 'w'.*option lr.*\n.*0: 1\n.*1: 2"):
            store.wait()
        optimizer.param_groups[0]["lr"] = 1
        store.push("w", torch.ones(1))
        return pulled(store, "w", 1)

    assert ranks(2).run(work) == [[-2]] * 2


@pytest.mark.parametrize("check_every", [0, 100])
def test_an_updater_that_differs_between_ranks_is_found(ranks, check_every):
    def work():
        store = kvstore.create("dist_sync", check_every=check_every)
        store.init("w", torch.zeros(1))
        store.set_updater(lambda key, summed, stored: stored.add_(roundel.rank()))
        try:
            for _ in range(2):
                store.pushpull("w", torch.ones(1))
        except roundel.MismatchError as error:
            return "the stored array's checksum" in str(error)

    assert ranks(2).run(work) == [True if check_every else None] * 2


def test_a_missing_push_is_an_error_not_a_hang(fresh_ranks):
    def work():
        store = kvstore.create("dist_sync")
        store.init(["a", "b"], [torch.zeros(1)] * 2)
        with pytest.raises(roundel.DeadlockError, match=r"key 'a'.*\n.*key 'b'"):
            store.pushpull("ab"[roundel.rank()], torch.ones(1))

    fresh_ranks(2).run(work)


def test_shutdown_finishes_the_pushes(ranks):
    def work():
        store, _ = with_sgd()
        store.push("w", torch.ones(1))
        roundel.shutdown()
        return pulled(store, "w", 1)

    assert ranks(2).run(work) == [[-2]] * 2
