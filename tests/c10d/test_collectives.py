"""torch.distributed's calls on the roundel back end."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp

import roundel
from tests.support.c10d import default_group, value


@pytest.fixture(params=[3, "aab"], ids=["host", "hosts"])
def run(request, ranks):
    def inside(work):
        with default_group("roundel"):
            return work(dist.get_rank())

    return lambda work: ranks(request.param).run(inside, work)


def test_reductions(run):
    def work(rank):
        assert dist.get_backend() == "roundel"
        stack = torch.stack([value(r, 6) for r in range(3)])
        for op, method in {"SUM": "sum", "AVG": "mean", "MIN": "amin", "PRODUCT": "prod"}.items():
            op, expected = getattr(dist.ReduceOp, op), getattr(stack, method)(0)
            for later in (False, True):
                own = value(rank, 6)
                work = dist.all_reduce(own, op, async_op=later)
                assert not later or work.get_future().wait()[0] is own
                assert torch.equal(own, expected)
            dist.reduce_scatter_tensor(part := torch.empty(2), value(rank, 6), op)
            assert torch.equal(part, expected.chunk(3)[rank])
            dist.reduce_scatter(
                part := torch.empty(rank + 1), list(value(rank, 6).split([1, 2, 3])), op
            )
            assert torch.equal(part, expected.split([1, 2, 3])[rank])
            dist.reduce(own := value(rank, 6), 1, op)
            assert torch.equal(own, expected if rank == 1 else stack[rank])
        dist.all_reduce(own := value(rank, 6), dist._make_nccl_premul_sum(0.5))
        assert torch.equal(own, stack.sum(0) / 2)
        assert torch.equal(
            functional.all_reduce(value(rank, 6), "sum", dist.group.WORLD), stack.sum(0)
        )
        with pytest.raises(ValueError, match="take integers and bools"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR)

    run(work)


def test_moving_data(run):
    def work(rank):
        every = [value(r, 3, 2) for r in range(3)]
        dist.broadcast(own := value(rank, 3, 2).t(), 2)
        assert torch.equal(own, every[2].t())
        dist.all_gather(rows := [torch.empty(r, 2) for r in range(3)], every[rank][:rank])
        assert all(torch.equal(rows[r], every[r][:r]) for r in range(3))
        dist.all_gather_into_tensor(joined := torch.empty(9, 2), every[rank], async_op=True).wait()
        assert torch.equal(joined, torch.cat(every))
        assert torch.equal(functional.all_gather_tensor(every[rank], 0, dist.group.WORLD), joined)

        column = torch.stack([x[rank] for x in every])
        dist.all_to_all_single(got := torch.empty(3, 2), every[rank])
        assert torch.equal(got, column)
        dist.all_to_all(list(got.zero_()), list(every[rank]))
        assert torch.equal(got, column)
        dist.all_to_all_single(got := torch.empty(3 * rank, 2), every[rank], [rank] * 3, [0, 1, 2])
        assert torch.equal(got, torch.cat([x.split([0, 1, 2])[rank] for x in every]))
        dist.scatter(got := torch.empty(3, 2), every if rank == 1 else None, 1)
        joined.zero_()
        dist.gather(got, list(joined.chunk(3)) if rank == 2 else None, 2)
        assert torch.equal(joined, torch.cat(every) * (rank == 2))

        dist.all_gather_object(objects := [None] * 3, "x" * rank)
        dist.broadcast_object_list(chosen := [rank], 1)
        assert (objects, chosen) == (["", "x", "xx"], [1])
        dist.barrier()

    run(work)


def test_subgroups(run):
    def work(rank):
        ends, low = dist.new_group([0, 2]), dist.new_group([0, 1])
        own = torch.tensor([rank + 1.0])
        if rank != 1:
            dist.all_reduce(own, group=ends)
        if rank != 2:
            dist.broadcast(own, 0, group=low)
            dist.destroy_process_group(low)
        dist.all_reduce(own)
        return own.item()

    assert run(work) == [12] * 3


def test_send_and_receive(run):
    def work(rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        for size in (5, 300_001):  # A ring, in which every rank sends first.
            got = torch.empty(size)
            ops = [
                dist.P2POp(dist.isend, value(rank, size), after),
                dist.P2POp(dist.irecv, got, before),
            ]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            assert torch.equal(got, value(before, size))
        sending = dist.isend(value(rank, 1, 2).expand(3, 2), after)
        dist.recv(strided := torch.empty(2, 3).t(), before)
        assert sending.wait() and torch.equal(strided, value(before, 1, 2).expand(3, 2))
        if rank == 0:
            sends = [dist.isend(torch.tensor(tag), 2, tag=tag) for tag in (1, 2)]
            assert all(work.wait() for work in sends)
            with pytest.raises(roundel.MismatchError, match="message 0 from rank 0 with tag 3"):
                dist.send(torch.ones(2), 2, tag=3)
        elif rank == 2:
            for tag in (2, 1):
                dist.recv(got := torch.tensor(0), 0, tag=tag)
                assert got == tag
            with pytest.raises(roundel.MismatchError, match="shapes"):
                dist.recv(torch.ones(3), 0, tag=3)
        with pytest.raises(ValueError, match="pass src"):
            dist.recv(torch.ones(1))

    run(work)


def test_a_mismatch_is_named_and_the_group_goes_on(run):
    def work(rank):
        with pytest.raises(roundel.MismatchError, match=r"rank 2: +\(4,\)"):
            dist.all_reduce(torch.ones(3 + (rank == 2)))
        with pytest.raises(roundel.MismatchError, match=r"rank 2: +\(9,\)"):
            dist.all_gather_into_tensor(torch.empty(3), torch.ones(1 + rank))
        with pytest.raises(ValueError, match="the output has 4"):
            dist.all_gather_into_tensor(torch.empty(4), torch.ones(1))
        dist.all_reduce(own := torch.ones(1))
        return own.item()

    assert run(work) == [3] * 3


def test_groups_can_be_made_and_destroyed_again_and_again(run):
    def work(rank):
        segments = []
        for _ in range(4):
            group = dist.new_group([0, 1, 2], use_local_synchronization=True)
            dist.all_gather_into_tensor(got := torch.zeros(3), torch.ones(1), group, async_op=True)
            dist.barrier(group)
            assert got.tolist() == [1, 1, 1]
            dist.destroy_process_group(group)
            with open("/proc/self/maps") as maps:
                segments.append(maps.read().count("memfd:roundel"))
        assert segments[-1] <= segments[0]

    run(work)


def test_a_receive_that_nobody_answers_is_a_deadlock(fresh_ranks):
    def work():
        with default_group("roundel"):
            dist.recv(torch.ones(1), 1) if dist.get_rank() == 0 else dist.barrier()

    for outcome in fresh_ranks(2).attempt(work, timeout=30):
        assert isinstance(outcome.error, roundel.DeadlockError), outcome.trace


def test_a_rank_that_dies_under_ddp_is_named(fresh_ranks):
    def work():
        with default_group("roundel"):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            loss = model(torch.ones(1, 2)).sum()
            if dist.get_rank() == 1:
                os._exit(4)
            loss.backward()

    survivor, _ = fresh_ranks(2).attempt(work, timeout=30)
    assert "rank 1 exited with status 4" in str(survivor.error)


def test_outputs_that_overlap_their_inputs_or_are_strided(run):
    def work(rank):
        n = 70_001
        every = torch.stack([value(r, 3, n) for r in range(3)])
        for place in range(3):
            whole = every[rank].clone()
            dist.all_gather_into_tensor(whole, whole[place])
            assert torch.equal(whole, every[:, place])
            whole = every[rank].clone()
            dist.reduce_scatter_tensor(whole[place], whole)
            assert torch.equal(whole[place], every.sum(0)[rank])
        dist.all_gather_into_tensor(strided := torch.empty(n, 3).t(), every[rank, 0])
        assert torch.equal(strided, every[:, 0])
        dist.reduce_scatter_tensor(strided[1], every[rank])
        assert torch.equal(strided[1], every.sum(0)[rank])

    run(work)


def test_no_second_copy_of_the_output_is_made(ranks):
    def work():
        rank = roundel.rank()
        whole, shard = value(rank, 3, 100_000), torch.empty(100_000)
        with default_group("roundel"), torch.profiler.profile(profile_memory=True) as profile:
            dist.all_gather_into_tensor(whole, whole[rank])
            dist.all_gather_into_tensor(whole, shard.fill_(rank))
            dist.reduce_scatter_tensor(shard, whole)
        assert shard.unique().tolist() == [3 * rank]
        return max(event.cpu_memory_usage for event in profile.events()) / shard.nbytes

    assert max(ranks(3).run(work)) < 0.1


def test_a_wait_times_out_and_the_operation_goes_on(ranks):
    def work():
        brief, rank = timedelta(milliseconds=20), roundel.rank()
        own, got, works = value(rank, 3), torch.zeros(3), []
        with default_group("roundel"):
            for turn in range(2):  # Rank 1 starts only when rank 0 has timed out.
                if rank == turn:
                    works = [dist.all_reduce(own, async_op=True), dist.barrier(async_op=True)]
                    works += [dist.isend(value(1, 3), 0) if rank else dist.irecv(got, 1)]
                    works[1].get_future()
                if rank == turn == 0:
                    for work in works:
                        with pytest.raises(RuntimeError, match=r"timed out.* 0.02 s"):
                            work.wait(brief)
                        assert not work.is_completed()
                    options = dist.distributed_c10d.BarrierOptions()
                    options.asyncOp, options.timeout = False, brief
                    with pytest.raises(RuntimeError, match="timed out"):
                        dist.group.WORLD.barrier(options)
                elif rank == turn:
                    dist.barrier()
                roundel.barrier()
            assert all(work.wait(timedelta(minutes=1)) for work in works)
        return own.tolist(), got.tolist()

    assert ranks(2).run(work) == [([1, 4, 7], [1, 3, 5]), ([1, 4, 7], [0, 0, 0])]


def test_a_failed_work_is_completed_and_holds_its_error(ranks):
    def work():
        with default_group("roundel"):
            work = dist.all_reduce(torch.ones(1 + roundel.rank()), async_op=True)
            while not work.is_completed():
                time.sleep(0.001)
            assert not work.is_success() and isinstance(work.exception(), roundel.MismatchError)
            with pytest.raises(roundel.MismatchError):
                work.wait(timedelta(minutes=1))
            dist.barrier()

    ranks(2).run(work)


def test_a_coalescing_block_waits_for_its_messages(run):
    def work(rank):
        got, rows = torch.zeros(5), torch.zeros(3, 2)
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.isend(value(rank, 5), (rank + 1) % 3)
            dist.irecv(got, (rank - 1) % 3)
            dist.all_gather(list(rows), value(rank, 2), async_op=True)
        assert torch.equal(got, value((rank - 1) % 3, 5))
        assert torch.equal(rows, torch.stack([value(r, 2) for r in range(3)]))

    run(work)


def test_training_goes_on_during_a_background_save(ranks, tmp_path):
    def work():
        rank = roundel.rank()
        with default_group("roundel"):
            for turn in range(2):  # The save's first call comes before the sum on rank 0 alone.
                if turn == rank:
                    saving = dcp.async_save({f"{rank}": value(rank, 5)}, checkpoint_id=tmp_path)
                    time.sleep(0.1)
                else:
                    summing = dist.all_reduce(own := value(rank, 2), async_op=True)
            saving.result(), summing.wait()
            dcp.load(loaded := {"0": torch.zeros(5), "1": torch.zeros(5)}, checkpoint_id=tmp_path)
        assert own.tolist() == [1, 4]
        assert all(torch.equal(loaded[f"{r}"], value(r, 5)) for r in range(2))

    ranks(2).run(work)


@pytest.mark.parametrize("default", ["gloo", "cpu:roundel,cuda:roundel", "cpu:gloo,cuda:roundel"])
def test_under_other_default_groups(ranks, default):
    def work():
        with default_group(default):
            ends, own = dist.new_group([0, 2], backend="roundel"), value(roundel.rank(), 2)
            if roundel.rank() != 1:
                dist.all_reduce(own, dist.ReduceOp.AVG, ends)
                dist.recv(own, 2, ends) if roundel.rank() == 0 else dist.send(own * 2, 0, ends)
                dist.destroy_process_group(ends)
            dist.all_reduce(own, group=dist.new_group())
            return own.tolist()

    assert ranks(3).run(work) == [[4, 12]] * 3


@pytest.mark.parametrize(("layout", "threaded"), [(2, False), ("ab", True)])
def test_ddp_uses_other_threads_only_where_overlap_pays(fresh_ranks, layout, threaded):
    def work():
        torch.set_num_threads(os.cpu_count())  # No core is idle.
        with default_group("roundel"):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
            model(torch.full((1, 3), float(dist.get_rank()))).backward()
            names = [thread.name for thread in threading.enumerate()]
            return model.module.weight.grad.tolist(), "roundel-future" in names

    assert fresh_ranks(layout).run(work) == [([[0.5] * 3], threaded)] * 2
