"""The torch.distributed back end, and elastic state, on CUDA tensors."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import roundel
from tests.c10d.test_clients import build
from tests.support.c10d import default_group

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
