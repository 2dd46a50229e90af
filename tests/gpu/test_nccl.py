"""NCCL's connections: how they start, which are opened, and that none hangs without a word."""

import os
import re
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import roundel
from roundel._log import log
from roundel._transport.cuda import nccl
from tests.gpu.layouts import captured, choose_gpu, delay
from tests.support.c10d import default_group
from tests.support.ranks import Ended

pytestmark = pytest.mark.gpu


def log_calls(folder):
    """Have NCCL write a line for each call to a file."""
    path = folder / str(roundel.rank())
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="COLL", NCCL_DEBUG_FILE=str(path))
    return path


def test_deterministic_mode_sums_in_rank_order_on_all_ranks_or_none(fresh):
    def work():
        rank = roundel.rank()
        values = torch.randn(4, 200_001, generator=torch.Generator().manual_seed(0)).cuda()
        in_order = values[0] + values[1] + values[2] + values[3]
        assert not torch.equal(roundel.allreduce(values[rank], op="sum"), in_order)
        torch.use_deterministic_algorithms(rank != 2)
        with pytest.raises(roundel.MismatchError, match=r"(?s)use_deterministic.*rank 2: +off"):
            roundel.allreduce(values[rank], op="sum")
        torch.use_deterministic_algorithms(True)
        assert torch.equal(roundel.allreduce(values[rank], op="sum"), in_order)
        if rank < 3:
            assert torch.equal(roundel.allreduce(values[rank], op="sum"), values[:3].cumsum(0)[2])
        roundel.join()

    fresh("nccl4").run(work)


def test_a_training_step_opens_no_send_connection_inside_a_host(fresh_ranks, tmp_path):
    def work():
        path, device = log_calls(tmp_path), choose_gpu("abcd")
        for dtype, options in (
            (torch.float32, {}),
            (torch.float32, {"compression": roundel.Compression.fp16}),
            (torch.float32, {"op": roundel.Adasum}),
            (torch.bfloat16, {}),
            (torch.bfloat16, {"master_weights": True}),
        ):
            model = nn.Linear(1024, 1024).to(device, dtype)
            sgd = torch.optim.SGD(model.parameters(), 0.1)
            optimizer = roundel.DistributedOptimizer(sgd, model, **options)
            model(torch.ones_like(model.bias)).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
        roundel.shutdown()
        return {int(n) for n in re.findall(r"Send: opCount.* root (\d+)", path.read_text())}

    assert fresh_ranks("xxyy").run(work) == [{2, 3}, {2, 3}, {0, 1}, {0, 1}]


def test_a_failed_connection_is_a_startup_error_and_nccl_conf_is_obeyed(fresh_ranks, tmp_path):
    (conf := tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME==no-such-interface\n")

    def work():
        if roundel.rank() == 1:
            os.environ["NCCL_CONF_FILE"] = str(conf)
        with pytest.raises(roundel.StartupError) as caught:
            roundel.allreduce(torch.ones(1, device=choose_gpu("ab")))
        assert roundel.rank() == 1 or "NCCL_SOCKET_IFNAME" not in os.environ
        roundel.shutdown()
        return str(caught.value)

    for text in fresh_ranks(2).run(work, timeout=60):
        assert re.search(
            r"(?s)rank 1 could not connect its GPU. NCCL: .*--gpus-per-task.*MIG", text
        )


def test_connecting_obeys_the_start_timeout(fresh_ranks):
    def work():
        tensor, real = torch.ones(1, device=choose_gpu("ab")), nccl.Communicator

        def late(*arguments):
            time.sleep(12 * roundel.rank())
            return real(*arguments)

        nccl.Communicator = late
        with pytest.raises(roundel.StartupError, match=r"after 5 s.*ROUNDEL_START_TIMEOUT"):
            roundel.allreduce(tensor)
        roundel.shutdown()

    fresh_ranks(2, start_timeout=5).run(work, timeout=60)


@pytest.mark.parametrize("seconds", [0, 0.02, 0.1, 0.2, 0.35, 0.5, 0.8, 1.2])
def test_a_rank_may_be_killed_at_any_moment_of_connecting(fresh_ranks, seconds):
    def work():
        tensor, real = torch.ones(2**18, device=choose_gpu("ab")), nccl.Communicator

        def doomed(*arguments):
            if roundel.rank() == 1:
                threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
            return real(*arguments)

        nccl.Communicator = doomed
        with pytest.raises(roundel.PeerLostError, match="rank 1 was killed"):
            while True:
                roundel.allreduce(tensor)
                roundel.alltoall(tensor)
                torch.cuda.synchronize()
        roundel.shutdown()
        return tensor.sum().item()

    assert fresh_ranks(2).attempt(work, timeout=60) == [2**18, Ended(-9)]


def test_a_peer_may_be_killed_while_shutdown_waits_for_the_gpu(fresh_ranks):
    def work():
        tensor = torch.ones(2**18, device=choose_gpu("ab"))
        delay(0)
        roundel.allreduce(tensor)
        torch.cuda.synchronize()
        if roundel.rank() == 1:
            delay(20)
        roundel.allreduce(tensor)
        if roundel.rank() == 1:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        roundel.shutdown()
        return tensor.sum().item()

    assert fresh_ranks(2).attempt(work, timeout=60) == [2**18, Ended(-9)]


def test_work_that_stands_still_gets_the_warning_and_then_the_shutdown(fresh):
    def work():
        tensor = torch.ones(99, device="cuda")
        delay(0)
        roundel.allreduce_(tensor, op="sum")
        torch.cuda.synchronize()
        with mock.patch.object(log, "warning") as warning:
            if roundel.rank() == 1:
                delay(12)
            roundel.allreduce_(tensor, op="sum", name="stuck")
            began = time.monotonic()
            torch.cuda.synchronize()
        assert roundel.rank() == 1 or time.monotonic() - began < 11
        with pytest.raises(roundel.DeadlockError, match=r'"stuck" has stood still.*SHUTDOWN_TIME'):
            roundel.barrier()
        return warning.call_args_list[0].args[1]

    job = fresh("nccl2")
    job.run(roundel.shutdown)
    limits = {"ROUNDEL_STALL_CHECK_TIME_SECONDS": "1", "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS": "4"}
    job.run(lambda: os.environ.update(limits))
    job.run(roundel.init)
    assert re.match(
        r'(?s)allreduce "stuck" has stood still on the GPU of rank 0.*usual causes',
        job.run(work, timeout=60)[0],
    )


def test_the_torch_distributed_back_end_uses_nccls_own_and_can_be_captured(fresh_ranks, tmp_path):
    def work():
        from torch.distributed.fsdp import fully_shard

        rank, path = roundel.rank(), log_calls(tmp_path)
        model = nn.Linear(8, 2, bias=False).to(choose_gpu("ab"))
        with default_group("roundel"):
            fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cuda", (2,)))
            model(own := torch.full((8,), 1.0 + rank, device="cuda")).sum().backward()
            assert model.weight.grad.full_tensor().tolist() == [[1.5] * 8] * 2
            graph, _ = captured(lambda: dist.all_reduce(own, async_op=True).wait())
            own.fill_(2 + rank)
            graph.replay()
            assert own.tolist() == [5] * 8
        return set(re.findall(r"(\w+): opCount", path.read_text()))

    for calls in fresh_ranks(2).run(work):
        assert calls == {"AllGather", "AllReduce", "ReduceScatter"}


SURVIVORS = """
import os, torch, roundel
from tests.gpu.layouts import captured, choose_gpu

roundel.init()
tensor, pair = torch.ones(9, device=choose_gpu("abc")), roundel.add_process_set([0, 1])
if roundel.rank() == 2:
    from roundel._transport.cuda import nccl
    nccl.Communicator = lambda *_: os._exit(0)
try:
    roundel.allreduce(tensor)
except roundel.PeerLostError:
    graph, total = captured(lambda: roundel.allreduce(tensor, op="sum", process_set=pair))
    graph.replay()
    print(total[0].item())
"""


def test_survivors_go_on_and_exit_with_an_aborted_communicator_and_a_living_graph(launch):
    launcher = launch("roundel", "run", "-np", "3", sys.executable, "-c", SURVIVORS)
    assert launcher.wait(timeout=90) == 0, launcher.stderr
    assert launcher.stdout.count("2.0") == 2
