"""A sharded optimizer's state outlives the workers that held it."""

import os
import signal
import time

import pytest
import torch

import roundel
from roundel._launch.options import LaunchError
from tests.elastic.training import worker
from tests.support.forked import run_elastic
from tests.support.optimizer_shards import Model, adamw, outcome, train, wrap

ALONE = {"min_ranks": 1, "cooldown_range": (600, 600)}  # Nobody takes a lost worker's place.


def step(model, optimizer, number):
    if number == 1:
        optimizer.add_param_group({"params": model.body.parameters()})
    optimizer.zero_grad()
    model.loss(number, rank=0).backward()  # The same on any number of ranks.
    optimizer.step()


def build(device="cpu"):
    model = Model(torch.float64, device)
    return model, torch.optim.AdamW([model.scale, *model.head.parameters()], 0.01)


def program(trouble, finished, device="cpu", **options):
    """`trouble(steps)` runs between a step and its commit."""
    roundel.init()
    model, optimizer = build(device)
    wrap(optimizer, model, **options)

    @roundel.elastic.run
    def loop(state):
        while state.last_steps < 2:
            step(model, optimizer, state.steps)
            trouble(state.steps)
            state.steps += 1
            state.last_steps += state.steps > 4 and finished()
            state.commit()
            time.sleep(0.01)
        return state.steps, outcome(model, optimizer)

    return loop(roundel.elastic.TorchState(model, optimizer, steps=0, last_steps=0))


def check(results):
    model, optimizer = build()
    for number in range(steps := results[0][0]):
        step(model, optimizer, number)
    expected = [(steps, outcome(model, optimizer))] * len(results)
    torch.testing.assert_close(results, expected, rtol=1e-6, atol=1e-8)


def kill(*victims):
    def trouble(steps):
        if steps == 3 and worker() in victims:
            os.kill(os.getpid(), signal.SIGKILL)

    return trouble


@pytest.mark.parametrize(
    "options",
    [
        {"shard": "gradients"},
        pytest.param({"shard": "state", "shard_within": "host"}, marks=pytest.mark.long),
    ],
)
def test_a_new_worker_takes_a_lost_ones_rows(options):
    def work():
        return program(kill(0), lambda: roundel.size() == 3, **options)

    check(run_elastic(work, 3, hosts={"a": 2, "b": 1}, min_ranks=2)[0])


@pytest.mark.long
def test_a_whole_host_may_be_lost():
    def work():
        return program(kill(0, 1), lambda: True, shard="state")

    check(run_elastic(work, 4, hosts={"a": 2, "b": 2}, **ALONE)[0])


@pytest.mark.long
def test_losing_a_part_and_its_copy_is_an_error():
    with pytest.raises(LaunchError, match="is on none of the remaining ranks"):
        run_elastic(lambda: program(kill(1, 2), lambda: True, shard="state"), 3, **ALONE)


@pytest.mark.long
def test_any_number_of_workers_may_be_dismissed_or_added(tmp_path):
    offer = tmp_path / "hosts"
    offer.write_text("a:4\n")

    def change(steps):
        later = {4: "a:1\n", 1: "a:1\nb:1\n"}.get(roundel.size())
        if roundel.rank() == 0 and steps > 1 and later:
            (tmp_path / "next").write_text(later)
            (tmp_path / "next").rename(offer)

    def work():
        return program(change, lambda: roundel.size() == 2, shard="gradients")

    options = {"min_ranks": 1, "max_ranks": 4, "discovery_script": f"cat '{offer}'"}
    check(run_elastic(work, 4, **options)[0])


def test_restoring_and_syncing_by_hand(ranks):
    def work():
        train(source := Model(torch.bfloat16), plain := adamw(source), 1)
        model = Model(torch.bfloat16)
        optimizer = wrap(adamw(model), model, shard="state", master_weights=True)
        if roundel.rank() == 0:
            optimizer.load_state_dict(plain.state_dict())
        state = roundel.elastic.TorchState(model, optimizer)
        state.sync()
        assert {
            entry["step"].item() for entry in optimizer.full_state_dict()["state"].values()
        } == {1}
        train(model, optimizer, 1)
        state.commit()
        train(model, optimizer, 2, first=1)
        expected = outcome(model, optimizer)
        state.restore()
        train(model, optimizer, 1, first=1)
        state.sync()
        train(model, optimizer, 1, first=2)
        torch.testing.assert_close(outcome(model, optimizer), expected, rtol=0, atol=0)

    ranks(3).run(work)
