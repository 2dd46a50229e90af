"""A run that is resumed goes on as the unbroken one does."""

import copy
import os
import time

import pytest
import torch
from torch import nn

import roundel
from roundel import checkpoint
from roundel.checkpoint import Checkpointer, CheckpointError
from tests.support.checkpoints import (
    backward,
    check_a_resumed_run_is_the_unbroken_one,
    new_run,
    saver_for,
    take_step,
    train,
    values,
)
from tests.support.logs import logged
from tests.support.sharded import Net, assert_same_weights
from tests.support.sharded import train as train_net


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-????????"))


def test_each_rank_resumes_with_its_own_random_state_and_buffers(ranks, tmp_path):
    check_a_resumed_run_is_the_unbroken_one(tmp_path / "no job", "cpu")
    found = ranks("aab").run(check_a_resumed_run_is_the_unbroken_one, tmp_path / "job", "cpu")
    assert found[0] != found[1]


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_further_objects_modules_and_optimizers_on_any_number_of_ranks(ranks, tmp_path):
    def work(first):
        model, other = Net(True, seed=first), Net(True, seed=first)
        optimizers = [torch.optim.AdamW(net.parameters(), lr=0.01) for net in (model, other)]
        for pair in zip(optimizers, (model, other), strict=True):
            roundel.DistributedOptimizer(*pair)
        own, same = Counter(roundel.rank() + 5 * first), Counter(first)
        objects = {"other": other, "its": optimizers[1], "own": own, "same": same, "no": None}
        torch.manual_seed(roundel.rank() + 10 * first)
        with Checkpointer(tmp_path, model, optimizers[0], **objects) as saver, logged() as messages:
            if not saver.resume():
                train_net(model, optimizers[0], [0])
                train_net(other, optimizers[1], [0, 1])
                saver.save()
        drawn = torch.rand(()).item()
        train_net(other, optimizers[1], [2])
        dense = Net(False, seed=1)
        train_net(dense, torch.optim.AdamW(dense.parameters(), lr=0.01), [0, 1, 2])
        assert_same_weights(other, dense)
        return own.count, same.count, drawn, [m for m in messages if '"own" differed' in m]

    saved = ranks(2).run(work, 1)
    assert ranks(2).run(work, 0) == saved
    owns, sames, drawn, warnings = zip(*ranks(3).run(work, 0), strict=True)
    assert owns == (5, 5, 5) and sames == (1, 1, 1) and list(map(len, warnings)) == [1, 0, 0]
    assert drawn[:2] == (saved[0][2], saved[1][2]) and len(set(drawn)) == 3
    checkpoint.load(tmp_path / "step-00000000", Net(False))  # As for an export.


def test_ranks_agree_on_the_steps_at_which_the_clock_saves(ranks, tmp_path):
    def work():
        with saver_for(tmp_path, run := new_run(), every_seconds=0.02, keep=None) as saver:
            train(run, saver, 12, lambda step: time.sleep(0.011 * (step % 3 == roundel.rank())))
        with saver_for(tmp_path / "never", run, every_seconds=1000) as saver:
            train(run, saver, 2)

    ranks(3).run(work)
    assert len(steps_in(tmp_path)) >= 2 and not steps_in(tmp_path / "never")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_save_waits_for_the_end_of_an_accumulation(ranks, tmp_path, set_to_none):
    def work(seed):
        run = new_run(seed, backward_passes_per_step=3)
        with saver_for(tmp_path, run, every_steps=4) as saver:
            saver.resume()
            while saver.steps < 10:
                backward(run)
                if saver.steps % 3 == 2:
                    run.optimizer.step()
                    run.optimizer.zero_grad(set_to_none)
                saver.step()
        return values(run)

    assert (job := ranks(2)).run(work, 0) == job.run(work, 1)
    assert steps_in(tmp_path) == [6, 9]


@pytest.mark.long
def test_a_compiled_step_ends_an_accumulation_too(tmp_path):
    run = new_run()
    step = torch.compile(lambda: run.optimizer.step(), backend="eager")
    with saver_for(tmp_path, run, every_steps=1) as saver:
        for _ in range(3):
            backward(run)
            step()
            saver.step()
    assert steps_in(tmp_path) == [1, 2, 3]


def test_only_trainable_weights_are_saved(tmp_path):
    def build(seed, base_seed=0):
        torch.manual_seed(base_seed)
        base = nn.Linear(500, 500).requires_grad_(False)
        torch.manual_seed(seed)
        model = nn.Sequential(base, nn.Linear(500, 2), nn.BatchNorm1d(2))
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = build(0)
    model(torch.randn(3, 500)).square().sum().backward()
    optimizer.step()
    with Checkpointer(tmp_path, model, optimizer, trainable_only=True) as saver:
        path = saver.save()
    assert sum(file.stat().st_size for file in path.iterdir()) < 50_000
    with logged() as messages, Checkpointer(tmp_path, *(fresh := build(1))) as saver:
        assert saver.resume() and not messages
        torch.testing.assert_close(fresh[0].state_dict(), model.state_dict(), rtol=0, atol=0)
        checkpoint.load(path, build(1, base_seed=1)[0])
    assert 'other values of the frozen "0.bias", "0.weight"' in messages[0]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, tmp_path):
    def work(seed, keep):
        run = new_run(seed)
        with logged() as messages, saver_for(tmp_path, run, every_steps=2, keep=keep) as saver:
            saver.resume()
            return saver.steps, train(run, saver, 7), [m for m in messages if "damaged" in m]

    def flip(file):
        file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))

    job = ranks(2)
    expected = job.run(work, 0, 3)
    flip(next(tmp_path.glob("step-00000006/*-1.safetensors")))
    next(tmp_path.glob("step-00000004/*.json")).unlink()
    (tmp_path / ".step-00000007.partial").mkdir()  # As a killed save leaves it.
    (tmp_path / "step-00000002" / "notes.txt").write_text("mine")
    found = job.run(work, 1, 1)
    assert [x[:2] for x in found] == [(2, x[1]) for x in expected] and not found[1][2]
    assert "checksum is wrong" in found[0][2][0] and "step-00000002 instead" in found[0][2][0]
    kept = ["step-00000002", "step-00000004.damaged", "step-00000006", "step-00000006.damaged"]
    assert sorted(os.listdir(tmp_path)) == kept
    assert os.listdir(tmp_path / "step-00000002") == ["notes.txt"]
    flip(next(tmp_path.glob("step-00000006/*-0.safetensors")))
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* can be loaded"):
        work(0, 1)
    assert sorted(os.listdir(tmp_path)) == kept


def test_mistakes_are_found_early_and_lose_nothing(tmp_path):
    run = new_run()
    for options, error, message in [
        ({"every_steps": 0}, ValueError, "every_steps must be a whole number above 0"),
        ({"every_seconds": "1"}, ValueError, "every_seconds must be a number"),
        ({"keep": 0}, ValueError, "keep must be"),
        ({"every_step": 5}, TypeError, "every_step= is no option"),
    ]:
        with pytest.raises(error, match=message):
            saver_for(tmp_path, run, **options)
    (tmp_path / "file").touch()
    stranger = torch.optim.SGD(nn.Linear(1, 1).parameters())
    for folder, options, message in [
        ("a", {"odd": Counter(print)}, "odd/count"),
        ("a", {"second": stranger}, "not in the model"),
        ("file", {}, "Cannot make the folder"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            saver_for(tmp_path / folder, run, signals=(), **options).step()

    with saver_for(tmp_path, run, every_steps=1) as saver:
        train(run, saver, 2)
    take_step(run)
    before, wider = values(run), copy.deepcopy(run.model).append(nn.Linear(1, 1))
    for call, message in [
        (saver_for(tmp_path, run, signals=()).step, r"up to step 2\. Call resume"),
        (saver_for(tmp_path, run, signals=(), more=Counter(0)).resume, 'lacks "more"'),
        (Checkpointer(tmp_path, run.model, signals=()).resume, 'has "schedule"'),
        (Checkpointer(tmp_path, wider, signals=()).resume, 'lacks "4.bias"'),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
    assert values(run) == before and steps_in(tmp_path) == [1, 2]
