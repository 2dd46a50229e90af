"""torch.distributed's calls on the roundel back end."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import roundel
from roundel._c10d.work import _in_background
from roundel._rendezvous.ranks import RankTable
from tests.support.c10d import default_group


@pytest.fixture(params=[3, "aab"], ids=["host", "hosts"])
def run(request, ranks):
    def inside(work):
        with default_group("roundel"):
            return work(dist.get_rank())

    return lambda work: ranks(request.param).run(inside, work)


def value(rank, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) * (rank + 1.0) + rank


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
        with pytest.raises(ValueError, match="no BXOR"):
            dist.all_reduce(torch.ones(1).int(), dist.ReduceOp.BXOR)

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
        with pytest.raises(roundel.MismatchError, match="numel"):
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


@pytest.mark.parametrize("idle_core", [False, True])
def test_ddp_uses_other_threads_only_if_a_core_is_idle(ranks, idle_core):
    def work():
        with (
            default_group("roundel"),
            mock.patch.object(RankTable, "crowded", return_value=not idle_core),
            mock.patch("roundel._c10d.work._in_background", wraps=_in_background) as handed_over,
        ):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
            model(torch.full((1, 3), float(dist.get_rank()))).backward()
            return model.module.weight.grad, handed_over.called

    for gradient, threaded in ranks(3).run(work):
        torch.testing.assert_close(gradient, torch.ones(1, 3))
        assert threaded == idle_core
