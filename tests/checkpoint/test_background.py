"""A save in the background has the values of its call, and its failure is never dropped."""

import contextlib
import os
import signal
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import roundel
from roundel import checkpoint
from roundel.checkpoint import CheckpointError
from tests.support import disks
from tests.support.checkpoints import (
    check_a_background_save_has_the_values_of_its_call,
    new_run,
    saver_for,
    slow_disk,
    take_step,
    values,
)
from tests.support.launcher import wait_until
from tests.support.ranks import Ended


def test_training_goes_on_while_it_is_written(ranks, tmp_path):
    check_a_background_save_has_the_values_of_its_call(tmp_path / "no job", "cpu")
    ranks("ab").run(check_a_background_save_has_the_values_of_its_call, tmp_path / "job", "cpu")


def test_a_failure_is_raised_once_on_every_rank_by_the_next_call(ranks, tmp_path):
    def work():
        run, path = new_run(), tmp_path / "last"
        roundel.keep_local(run.model[1].running_mean)  # So that rank 1 writes too.
        saver = saver_for(tmp_path / "series", run, signals=())
        checkpoint.save(path, run.model, extra="first")

        def failed_save():
            with disks.full_after(50) if roundel.rank() else disks.ordinary():
                handle = checkpoint.save(path, run.model, extra="second", wait=False)
                wait_until(handle.done)
            roundel.barrier()
            return handle

        def after_one_rank_has_waited(handle):
            with contextlib.suppress(CheckpointError):
                roundel.rank() or handle.wait()
            checkpoint.load(path, run.model)

        for call in [
            lambda handle: handle.wait(),
            lambda _: checkpoint.save(path, run.model),
            lambda _: checkpoint.load(path, run.model),
            lambda _: saver.step(),
            lambda _: saver.close(),
            after_one_rank_has_waited,
        ]:
            handle = failed_save()
            with pytest.raises(CheckpointError, match=r"(?s)background failed.*rank 1: .*large"):
                call(handle)
            assert checkpoint.load(path, run.model) == "first"
        failed_save()
        with pytest.raises(CheckpointError, match="background failed"):
            roundel.shutdown()

    ranks(2).run(work)
    assert len(os.listdir(tmp_path / "last")) == 3


def test_a_rank_that_dies_while_it_writes_is_named(fresh_ranks, tmp_path):
    def work():
        roundel.keep_local(model := nn.Linear(2, 2))
        checkpoint.save(tmp_path, model, extra="first")
        with slow_disk():
            handle = checkpoint.save(tmp_path, model, wait=False)
            roundel.barrier()
            if roundel.rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(CheckpointError, match="rank 1 has left the job"):
            handle.wait()

    assert fresh_ranks(3).attempt(work) == [None, Ended(-signal.SIGKILL), None]
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.long
@pytest.mark.parametrize("init", ["", "roundel.init()"])
def test_the_program_waits_for_it_at_exit_and_fails_if_it_does(launch, tmp_path, init):
    script = f"""
import resource, sys, torch, roundel
{init}
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), -1))
roundel.checkpoint.save("last", torch.nn.Linear(3000, 3000), extra=sys.argv[1], wait=False)
"""
    launch("roundel", "run", "-np", 1, sys.executable, "-c", script, -1).succeed()
    failed = launch("roundel", "run", "-np", 1, sys.executable, "-c", script, 1000)
    assert failed.wait() == 1 and "background failed" in failed.stderr
    assert checkpoint.load(tmp_path / "last", nn.Linear(3000, 3000)) == "-1"


def test_ctrl_c_on_one_rank_during_a_save_ends_it_on_all(ranks, tmp_path):
    def work():
        roundel.keep_local(model := nn.Linear(2, 2))
        for victim in (0, 1):
            if roundel.rank() == victim:
                interrupted = mock.patch("os.fsync", side_effect=KeyboardInterrupt)
                with interrupted, pytest.raises(KeyboardInterrupt):
                    checkpoint.save(tmp_path, model)
            else:
                with pytest.raises(CheckpointError, match=f"{victim} raised KeyboardInterrupt"):
                    checkpoint.save(tmp_path, model)
        checkpoint.save(tmp_path, model)

    ranks(2).run(work)
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("wait", [True, False])
def test_the_files_are_safetensors_of_any_dtype_and_layout(tmp_path, wait):
    base = torch.arange(30).view(2, 3, 5)
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.float64]
    extra = {str(dtype): base.to(dtype).permute(2, 0, 1)[1:] for dtype in dtypes}
    extra |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(2), "é": torch.ones(1).expand(7)}
    extra["chunks"] = torch.arange(2_500_001)
    run = new_run()
    take_step(run)
    checkpoint.save(tmp_path, run.model, run.optimizer, extra=extra, wait=wait)
    fresh = new_run(seed=1)
    loaded = checkpoint.load(tmp_path, fresh.model, fresh.optimizer)
    stored = safetensors.torch.load_file(next(tmp_path.glob("*.safetensors")))
    assert values(fresh) == values(run)
    for name, tensor in extra.items():
        for found in (loaded[name], stored[f"extra/{name}"]):
            assert found.dtype == tensor.dtype and torch.equal(found.double(), tensor.double())
