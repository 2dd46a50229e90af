"""A folder always holds a whole checkpoint, whoever else uses it and however a save ends."""

import contextlib
import itertools
import os
import signal
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import roundel
from roundel import checkpoint
from roundel.checkpoint import CheckpointError
from tests.support import disks
from tests.support.ranks import Ended
from tests.support.sharded import Net, assert_same_weights


def save(path, number):
    """A checkpoint whose weights and `extra` are all `number`."""
    model = nn.Linear(3, 5)
    for parameter in model.parameters():
        nn.init.constant_(parameter, number)
    checkpoint.save(path, model, extra=number)


def load(path, kind=nn.Linear):
    number = checkpoint.load(path, model := kind(3, 5))
    assert all((parameter == number).all() for parameter in model.parameters())
    return number


def at_call(name, number, action):
    """Runs `action` once, before that call of `os.name`."""
    real, calls = getattr(os, name), itertools.count()

    def function(*args, **kwargs):
        if next(calls) == number:
            action()
        return real(*args, **kwargs)

    return mock.patch.object(os, name, function)


@pytest.mark.parametrize("disk", [disks.ordinary, disks.limited])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("call", ["fsync", "replace", "unlink", "mkdir"])
def test_a_second_save_at_any_point_of_a_first(tmp_path, disk, first, call):
    for number in itertools.count():
        path, outcomes = tmp_path / str(number) / "run", {}

        def attempt(value, path=path, outcomes=outcomes):
            outcomes[value] = False
            with contextlib.suppress(CheckpointError):
                save(path, value)
                outcomes[value] = True

        with disk():
            if not first:
                save(path, 0)
            with at_call(call, number, lambda attempt=attempt: attempt(2)):
                attempt(1)
            assert outcomes[load(path)]
            save(path, 3)
        assert os.listdir(path.parent) == ["run"] and len(os.listdir(path)) == 2
        if 2 not in outcomes:
            break
    assert number


def test_the_job_that_is_refused_is_told_why(tmp_path):
    refused = pytest.raises(CheckpointError, match="Another job is saving to it")

    def second():
        with refused:
            save(tmp_path, 2)

    with at_call("fsync", 0, second):
        save(tmp_path, 1)
    assert load(tmp_path) == 1
    with disks.limited(), at_call("fsync", 0, lambda: save(tmp_path, 4)), refused:
        save(tmp_path, 3)
    assert load(tmp_path) == 4


def test_ranks_load_while_another_job_saves(ranks, tmp_path):
    def keep_saving():
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            save(tmp_path, number)

    def work():
        seen = []
        while len(set(seen)) < 10:
            seen.append(load(tmp_path, roundel.nn.ColumnParallelLinear))
        return seen

    job, done = ranks(2), threading.Event()
    save(tmp_path, 0)
    (writer := threading.Thread(target=keep_saving)).start()
    try:
        first, second = job.run(work)
    finally:
        done.set()
        writer.join()
    assert first == second == sorted(first)


@pytest.mark.parametrize("first", [True, False])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint(fresh_ranks, tmp_path, first):
    def work(flushes):
        kill = lambda: roundel.rank() or os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        with at_call("fsync", flushes, kill):
            checkpoint.save(path, Net(True, seed=1), extra=1)

    path, found = tmp_path / "run", []
    if not first:
        checkpoint.save(path, Net(False, seed=0), extra=0)
    for flushes in (0, 2, 3 + first):
        assert fresh_ranks(2).attempt(work, flushes)[0] == Ended(-signal.SIGKILL)
        found.append(checkpoint.load(path, model := Net(False, seed=2)) if path.exists() else None)
        if found[-1] is not None:
            assert_same_weights(model, Net(False, seed=found[-1]), 0)
        assert len({file.name[:16] for file in tmp_path.glob("*/*-[01].*")}) <= 2 - first
    assert found == ([None, None, 1] if first else [0, 0, 1])
    checkpoint.save(path, Net(False))
    assert os.listdir(tmp_path) == ["run"] and len(os.listdir(path)) == 2


def test_only_our_own_leftovers_are_deleted(tmp_path):
    safetensors.torch.save_file({"model/weight": torch.ones(1)}, tmp_path / ".tmpAb12Cd")
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / ".tmpTheirs")
    (tmp_path / ".tmpFolder").mkdir()
    for name in (".tmp123456", "model.safetensors", "0123456789abcdef-0.safetensors.bak"):
        (tmp_path / name).write_text("mine")
    theirs = set(os.listdir(tmp_path)) - {".tmpAb12Cd"}
    save(tmp_path, 1)
    save(tmp_path, 2)
    assert theirs < set(os.listdir(tmp_path)) and len(os.listdir(tmp_path)) == len(theirs) + 2


def test_a_failed_save_is_an_error_on_every_rank_and_loses_nothing(ranks, tmp_path):
    def work():
        model, rank = Net(True), roundel.rank()
        checkpoint.save(tmp_path, model, extra="first")
        (loop := []).append(loop)
        for target, extra, message in [
            (model, {"model": model}, '"extra/model" is a Net'),
            (model, loop, "nested more than 64 deep"),
            (nn.Linear(2, 2 + rank), None, "shapes on rank 1 are not rank 0's"),
            (nn.LazyLinear(2), None, '"model/weight" has no values yet'),
        ]:
            with pytest.raises(CheckpointError, match=message):
                checkpoint.save(tmp_path, target, extra=extra)
        with pytest.raises(CheckpointError, match="the same path"):
            checkpoint.save(tmp_path / str(rank), model)
        for path in (tmp_path, tmp_path / "new"):
            disk = disks.full_after(100) if rank else disks.ordinary()
            with disk, pytest.raises(CheckpointError, match=r"rank 1: .*too large"):
                checkpoint.save(path, model)
        return checkpoint.load(tmp_path, model)

    assert ranks(2).run(work) == ["first"] * 2
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.long
def test_a_save_past_the_limits_of_a_load_is_refused(tmp_path):
    save(tmp_path, 1)
    for extra, message in [
        ("x" * (257 << 20), "over the limit of 256 MiB"),
        ({"x" * 101_000_000: torch.ones(1)}, "(?i)header.*large"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            checkpoint.save(tmp_path, nn.Linear(1, 1), extra=extra)
    assert load(tmp_path) == 1 and len(os.listdir(tmp_path)) == 2
