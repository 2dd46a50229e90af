"""The torch.distributed back end, and elastic state, on CUDA tensors."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import roundel
from tests.support.c10d import build, default_group, value

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_equals_one_process(fresh_ranks, kind):
    def trained(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]

    def work():
        from torch.distributed.fsdp import fully_shard

        device, rank = roundel.device(), roundel.rank()
        model, reference = build().to(device), build().to(device)
        batches = torch.randn(5, 6, 7, generator=torch.Generator().manual_seed(0)).to(device)
        with default_group("roundel"):
            if kind == "ddp":
                model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
            else:
                fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cuda", (2,)))
            torch.testing.assert_close(
                trained(model, batches[:, rank::2]), trained(reference, batches)
            )

    fresh_ranks(2).run(work)


def test_averages_and_messages(fresh_ranks):
    def work():
        rank = roundel.rank()
        with default_group("roundel"):
            dist.all_reduce(
                own := torch.full((5,), 1.0 + rank, device=roundel.device()), dist.ReduceOp.AVG
            )
            dist.recv(own, 0) if rank else dist.send(own * 2, 1)
            return own.tolist()

    assert fresh_ranks(2).run(work) == [[1.5] * 5, [3] * 5]


def test_coalescing_bitwise_ops_and_timed_waits(fresh_ranks):
    def work():
        device, rank = roundel.device(), roundel.rank()
        own, other = (value(r, 6).to(device) for r in (rank, 1 - rank))
        both = torch.stack([value(r, 6) for r in range(2)]).to(device)
        total, got, shard = own.clone(), torch.zeros_like(own), own.new_zeros(3)
        joined, rows, bits = torch.zeros_like(both), torch.zeros_like(both), own.long()
        with default_group("roundel"):
            with dist._coalescing_manager(device=device, async_ops=True) as block:
                dist.all_reduce(total)
                dist.isend(own, 1 - rank)
                dist.irecv(got, 1 - rank)
            block.wait()
            dist.all_gather_coalesced([[row] for row in rows], [own])
            dist.all_gather_into_tensor(joined, own, async_op=True).wait(timedelta(minutes=1))
            dist.reduce_scatter_tensor(shard, own, async_op=True).get_future().wait()
            dist.all_reduce(bits, dist.ReduceOp.BXOR)
            torch.testing.assert_close(
                [total, got, rows, joined, shard, bits],
                [own + other, other, both, both, total.chunk(2)[rank], own.long() ^ other.long()],
            )

    fresh_ranks(2).run(work)


def test_gathering_into_a_tensor_makes_no_second_copy(fresh_ranks):
    def work():
        device = roundel.device()
        own = torch.full((1 << 24,), 1.0 + roundel.rank(), device=device)
        joined = own.new_zeros(2, len(own))
        with default_group("roundel"):
            for _ in range(2):  # The first call makes the transport's lasting buffers.
                torch.cuda.reset_peak_memory_stats(device)
                before = torch.cuda.memory_allocated(device)
                dist.all_gather_into_tensor(joined, own)
            assert torch.cuda.max_memory_allocated(device) - before < own.nbytes
            return joined.amin(1).tolist(), joined.amax(1).tolist()

    assert fresh_ranks(2).run(work) == [([1, 2], [1, 2])] * 2


def test_sparse_ddp_with_uneven_data_during_a_background_save(fresh_ranks, tmp_path):
    def work():
        device, rank = roundel.device(), roundel.rank()
        table, dense = nn.Embedding(3, 1, sparse=True).to(device), nn.Linear(1, 1).to(device)
        with default_group("roundel"):
            wrapped = [nn.parallel.DistributedDataParallel(model) for model in (table, dense)]
            saving = dcp.async_save(table.state_dict(), checkpoint_id=tmp_path)
            wrapped[0](torch.tensor([rank], device=device)).sum().backward()
            with wrapped[1].join(divide_by_initial_world_size=False):
                for _ in range(1 + rank):
                    dense.zero_grad()
                    wrapped[1](torch.ones(1, device=device)).sum().backward()
            saving.result()
            dcp.load(loaded := {"weight": torch.zeros(3, 1, device=device)}, checkpoint_id=tmp_path)
            assert torch.equal(loaded["weight"], table.weight)
            return table.weight.grad.to_dense().flatten().tolist(), dense.bias.grad.item()

    assert fresh_ranks(2).run(work) == [([0.5, 0.5, 0], 1)] * 2


def test_elastic_state_syncs_and_rolls_back(fresh_ranks):
    def work():
        model, calls = nn.Linear(3, 1).to(roundel.device()), []
        model.bias.data.fill_(1 + roundel.rank())

        @roundel.elastic.run
        def loop(state):
            calls.append(model.bias.item())
            model.bias.data += roundel.allreduce(model.bias.data, op="sum")
            state.commit()
            model.bias.data.zero_()
            if len(calls) == 1:
                raise roundel.RoundelError("once")

        loop(roundel.elastic.TorchState(model))
        return calls

    assert fresh_ranks(2).run(work) == [[1, 3]] * 2
