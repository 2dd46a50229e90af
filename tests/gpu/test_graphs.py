"""Collectives and whole training steps in CUDA graphs."""

import copy
import os
import signal

import pytest
import torch
from torch import nn

import roundel
from tests.gpu import layouts
from tests.gpu.layouts import captured
from tests.support.ranks import Ended

pytestmark = pytest.mark.gpu


def test_a_replay_gives_what_the_call_would_or_the_capture_says_why_not(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        own = torch.zeros(size * 150_001, device="cuda")
        unwaited = torch.zeros(5, device="cuda")

        def calls():
            handle = roundel.allreduce_async(own, name="overlapped", op="sum")
            results = [
                roundel.allreduce(own),
                roundel.allreduce(own.repeat(2).bfloat16()),
                roundel.allreduce(own, compression=roundel.Compression.fp16),
                roundel.allreduce(own[:9].long()),
                *roundel.grouped_allreduce([own[:7], own[9:99]], op="max"),
                roundel.reducescatter(own.half()),
                roundel.allgather(own[: rank + 1]),
                roundel.broadcast(own, size - 1),
                roundel.alltoall(own),
            ]
            return [*results, handle.wait()]

        def with_one_unwaited():
            results = calls()
            handle = roundel.allreduce_async_(unwaited.fill_(1 + rank), op="max")
            if not torch.cuda.is_current_stream_capturing():
                handle.wait()
            return results

        name = layouts.transport()
        if "IPC" in name or name == "host memory":
            with pytest.raises(RuntimeError, match=f"cannot be captured .* goes by {name}"):
                captured(lambda: roundel.allreduce(own + 1))
            assert roundel.allreduce(own + 1)[0] == 1
            return
        graph, results = captured(with_one_unwaited)
        for step in range(3):
            own.random_(9, generator=torch.Generator("cuda").manual_seed(step * size + rank))
            unwaited.zero_()
            graph.replay()
            assert unwaited.tolist() == [size] * 5
            assert all(map(torch.equal, results, calls()))

    anywhere.run(work)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float64, {}, 1e-12),
        (torch.float32, {"compression": "fp16"}, 2e-3),
        (torch.bfloat16, {"master_weights": True}, 3e-2),
    ],
    ids=["plain", "compressed", "master-weights"],
)
def test_a_replayed_training_step_equals_one_process(fresh, dtype, options, tolerance):
    def work():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 1)).to("cuda", dtype)
        alone, batches = copy.deepcopy(model).double(), torch.randn(20, 2, 4, 9).to("cuda", dtype)
        ours, plain = (torch.optim.SGD(m.parameters(), 0.02, momentum=0.9) for m in (model, alone))
        more = {"compression": getattr(roundel.Compression, options.get("compression", "none"))}
        ours = roundel.DistributedOptimizer(ours, model, bucket_bytes=256, **options | more)

        def step(model, optimizer, inputs):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        inputs = batches[0, roundel.rank()].clone()
        graph, _ = captured(lambda: step(model, ours, inputs), warm_up=3)
        for batch in batches[1:-1]:
            inputs.copy_(batch[roundel.rank()])
            graph.replay()
        step(model, ours, batches[-1, roundel.rank()])
        for batch in [batches[0], batches[0], *batches]:
            step(alone, plain, batch.flatten(0, 1).double())
        got, expected = (nn.utils.parameters_to_vector(m.parameters()) for m in (model, alone))
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance)
        return got.detach().cpu()

    assert torch.equal(*fresh("nccl2").run(work))


def test_mistakes_with_graphs_get_errors(fresh):
    def work():
        rank, tensor = roundel.rank(), torch.ones(99, device="cuda")
        graphs = [captured(lambda: roundel.allreduce(tensor, op="sum")) for _ in range(2)]
        with pytest.raises(roundel.MismatchError, match="different values of the graph"):
            graphs[rank][0].replay()
        with pytest.raises(roundel.MismatchError, match=r"(?s)graph_replay.*barrier"):
            roundel.barrier() if rank else graphs[0][0].replay()
        with pytest.raises(roundel.MismatchError, match="states of CUDA graph capture"):
            roundel.allreduce(tensor) if rank else captured(lambda: roundel.allreduce(tensor), 0)
        if rank == 0:
            with pytest.raises(roundel.MismatchError, match=r"join\(\): rank 1"):
                graphs[0][0].replay()
        roundel.join()
        with pytest.raises(RuntimeError, match="tensors that are not on cuda"):
            captured(lambda: roundel.grouped_allreduce([tensor + 1, torch.ones(1)]))
        own = [roundel.add_process_set([r]) for r in range(2)][rank]
        with pytest.raises(RuntimeError, match="Warm up"):
            captured(lambda: roundel.allreduce(tensor + 1, process_set=own), 0)

        graph, total = captured(
            lambda: roundel.allreduce(roundel.allreduce(tensor, process_set=own))
        )
        tensor.fill_(2 * rank)
        graph.replay()
        assert total.tolist() == [1] * 99
        if rank == 1:
            return roundel.shutdown()
        with pytest.raises(roundel.PeerLostError, match="rank 1 shut down"):
            graph.replay()

    fresh("nccl2").run(work, timeout=90)


def test_a_peer_that_is_killed_during_a_replay_leaves_no_gpu_waiting(fresh):
    def work():
        tensor = torch.ones(99, device="cuda")
        graph, _ = captured(lambda: roundel.allreduce(tensor))
        if roundel.rank() == 1:
            layouts.delay(60)
        graph.replay()
        roundel.barrier()
        if roundel.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.cuda.synchronize()
        with pytest.raises(roundel.PeerLostError, match="rank 1 was killed"):
            graph.replay()
        roundel.shutdown()
        return tensor.sum().item()

    assert fresh("nccl2").attempt(work, timeout=60) == [99, Ended(-9)]
