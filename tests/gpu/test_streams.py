"""Order between streams, the life of memory, and what happens to a GPU when a peer goes."""

import os
import pickle
import signal
import sys
from unittest import mock

import pytest
import torch

import roundel
from roundel._engine.cuda.stream import Fence
from roundel._engine.request import Request, Spec
from roundel._kernels.packing import PaddedList
from roundel._log import log
from tests.gpu.layouts import delay
from tests.support.ranks import Ended

pytestmark = pytest.mark.gpu
PAIRS = ["ipc2", "nccl2"]


def warm_up():
    """Loading a kernel waits for the whole GPU, which would hide a race."""
    delay(0)
    tensor = torch.zeros(4096, device="cuda").fill_(1)
    roundel.allreduce_(tensor, op="sum").clone()
    roundel.broadcast_(tensor, 0)
    torch.cuda.synchronize()
    roundel.barrier()
    return tensor


def race(late_ranks):
    """Whether a sum comes out right when some ranks' streams are slow to write their terms."""
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor, seen = warm_up().zero_(), torch.zeros(4096, device="cuda")
        torch.cuda.synchronize()
        if roundel.rank() in late_ranks:
            delay(1)
        tensor.fill_(1 + roundel.rank())
        seen.copy_(roundel.allreduce_(tensor, op="sum"))
        torch.cuda.synchronize()
    return seen.tolist() == [3] * 4096


@pytest.mark.parametrize("layout", PAIRS)
def test_both_fences_are_there_and_both_are_needed(fresh, layout):
    def without_fence(before):
        real = torch.cuda.Stream.wait_event

        def wait_event(stream, event):
            if (stream.priority < 0) != before:  # Only the group's stream has a high priority.
                real(stream, event)

        with mock.patch.object(torch.cuda.Stream, "wait_event", wait_event):
            return race([1])

    job = fresh(layout)
    assert job.run(race, [1]) == [True, True]
    assert not job.run(without_fence, True)[0]
    assert not job.run(without_fence, False)[0]


@pytest.mark.parametrize("layout", PAIRS)
def test_the_host_runs_ahead_and_memory_outlives_its_use(fresh, layout):
    def work():
        tensor, rank, side = warm_up(), roundel.rank(), torch.cuda.Stream()
        for waiting_on in (torch.cuda.current_stream(), side, None):
            if rank == 1:
                delay(1)
            busy = torch.cuda.current_stream().record_event()
            first = roundel.allreduce_async(tensor, op="sum")  # Holds up the group's stream.
            handle = roundel.allreduce_async(torch.empty_like(tensor).fill_(1 + rank), op="sum")
            if waiting_on is None:
                (result,) = handle._request.outputs
                roundel.barrier()
            else:
                with torch.cuda.stream(waiting_on):
                    result = handle.wait()
            assert rank == 0 or not busy.query()
            del handle
            scribbles = [torch.empty_like(tensor).fill_(-9) for _ in range(8)]
            torch.cuda.synchronize()
            assert result.tolist() == [3] * 4096
            del first, scribbles

        before = torch.cuda.memory_allocated()
        roundel.allreduce(torch.ones(2**20, device="cuda"))
        assert torch.cuda.memory_allocated() < before + 2**20  # Nothing is kept after a wait.

    fresh(layout).run(work)


def synchronize(_):
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("layout", "wait"),
    [
        *((name, synchronize) for name in [*PAIRS, "both"]),
        *((name, pickle.dumps) for name in PAIRS),
    ],
)
def test_a_killed_peer_leaves_no_gpu_waiting(fresh, layout, wait):
    def work():
        tensor = warm_up()
        if roundel.rank() == 1:
            delay(120)
        roundel.allreduce_(tensor, op="sum")
        roundel.barrier()
        if roundel.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        wait(tensor)
        with pytest.raises(roundel.PeerLostError, match="rank 1 was killed"):
            roundel.allreduce_(tensor)
        roundel.shutdown()
        return torch.ones(3, device="cuda").sum().item()

    job = fresh(layout)
    expected = [Ended(-9) if rank == 1 else 3 for rank in range(job.size)]
    assert job.attempt(work, timeout=60) == expected


@pytest.mark.parametrize("layout", PAIRS)
def test_a_rank_that_finishes_first_spoils_nothing(fresh, layout):
    def work():
        tensor = warm_up().fill_(7 - roundel.rank())
        if roundel.rank() == 1:
            delay(2)
        roundel.broadcast_(tensor, 0)
        if roundel.rank() == 0:
            roundel.shutdown()
            os._exit(0)
        return set(tensor.tolist())

    assert fresh(layout).attempt(work, timeout=60) == [Ended(0), {7}]


@pytest.mark.parametrize("layout", PAIRS)
def test_a_submit_never_waits_for_a_peer(fresh, layout):
    def work():
        rank, tensor = roundel.rank(), warm_up()
        for late in (0, 1):
            if rank != late:
                handle = roundel.allreduce_async(tensor, name="early", op="sum")
            roundel.barrier()
            if rank == late:
                handle = roundel.allreduce_async(tensor, name="early", op="sum")
            names = ["a", "b"][:: 1 if rank else -1]
            crossed = [roundel.allreduce_async(tensor, name=name, op="sum") for name in names]
            assert all(torch.equal(h.wait(), 2 * tensor) for h in [handle, *crossed])

    fresh(layout).run(work)


def test_a_second_job_and_one_without_triton(fresh):
    def work():
        from roundel._kernels.packers import fused_packer

        if roundel.rank() == 1:
            fused_packer.cache_clear()
            sys.modules["roundel._kernels.packing_triton"] = None
        roundel.shutdown()
        roundel.init()
        own = torch.full((999,), 30000.0 + 16 * roundel.rank(), device="cuda").half()
        with mock.patch.object(log, "warning") as warning:
            assert roundel.allreduce(own, op="max").tolist() == [30016] * 999
        return [call.args[0] for call in warning.call_args_list if "Triton" in call.args[0]]

    assert list(map(len, fresh("ipc2").run(work))) == [1, 0]


def test_debug_mode_names_the_rank_that_sent_a_nan(fresh):
    def work():
        own = torch.ones(99, device="cuda")
        own[50] /= roundel.rank()
        with mock.patch.object(log, "warning") as warning:
            roundel.allreduce(own, name="loss")
            roundel.allreduce(torch.ones(99, device="cuda"))
        return [call.args[1] for call in warning.call_args_list]

    assert fresh("ipc2", debug=1).run(work) == [['allreduce "loss"'], []]


def test_tensors_on_another_gpu_get_their_results(fresh):
    def work():
        tensor = warm_up()
        # One GPU has no second one, but to() can be made to copy as though it had.
        stored = tensor.view(64, 64).T
        request = Request(Spec("allreduce"), None, [stored], [stored])
        request.layout = PaddedList([stored]).layout
        with mock.patch.object(torch.Tensor, "to", lambda self, device: self.clone()):
            fence = Fence(request, tensor.device, on_other_gpu=True)
        (copy,) = request.inputs
        assert copy is request.outputs[0] and copy.data_ptr() != tensor.data_ptr()
        assert copy.stride() == stored.stride()
        request.outputs[0].fill_(5)
        fence.done = torch.cuda.current_stream().record_event()
        fence.follow(request)
        assert set(tensor.tolist()) == {5}

    fresh("one").run(work)
