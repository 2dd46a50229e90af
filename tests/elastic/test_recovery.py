"""Workers that die, come and go."""

import json
import os
import random
import signal
import time

import pytest
import torch

import roundel
from roundel._launch.options import LaunchError
from tests.elastic.training import build, check, loss_on, train, worker
from tests.support.forked import run_elastic


def at(step, victims, action):
    def before_step(state):
        if state.steps == step and worker() in victims:
            action()

    return before_step


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("bad batch")


@pytest.mark.parametrize("hosts", [None, {"a": 2, "b": 1}], ids=["host", "hosts"])
@pytest.mark.parametrize(("victim", "api"), [(0, "roundel"), (1, "horovod")])
def test_survivors_go_on_and_a_new_worker_takes_the_slot(hosts, victim, api):
    def finished(state):
        return state.steps > 4 and roundel.size() == 3

    results, _ = run_elastic(
        lambda: train(finished, at(4, [victim], kill), api), 3, hosts=hosts, min_ranks=2
    )
    check(results)
    by_worker = {result["worker"]: result for result in results}
    assert set(by_worker) == {0, 1, 2, 3} - {victim}
    assert by_worker[3]["slot"] == victim and by_worker[3]["resets"] == []
    assert by_worker[2]["slot"] == (0 if hosts else 2) and by_worker[2]["resets"][-1] == 3


@pytest.mark.parametrize("killed_in", [2, 4], ids=["the step that adds it", "a later step"])
def test_a_new_worker_comes_after_add_param_group(killed_in):
    def start(seed):
        model, _, _ = build(seed)
        model[0].requires_grad_(False)
        return model, torch.optim.Adam(model[2].parameters(), 0.01)

    def step(model, optimizer, number):
        if number == 2:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
        optimizer.zero_grad()
        loss_on(model, [number % 50]).backward()  # The same on any number of ranks.
        optimizer.step()

    def work():
        roundel.init()
        model, optimizer = start(worker())
        roundel.DistributedOptimizer(optimizer, model)

        @roundel.elastic.run
        def loop(state):
            while state.last_steps < 3:
                step(model, optimizer, state.steps)
                at(killed_in, [1], kill)(state)
                state.steps += 1
                state.last_steps += state.steps > 5 and roundel.size() == 2
                state.commit()
                time.sleep(0.01)
            return state.steps, model.state_dict()

        return loop(roundel.elastic.TorchState(model, optimizer, steps=0, last_steps=0))

    results, _ = run_elastic(work, 2, min_ranks=1)
    model, optimizer = start(0)
    for number in range(steps := results[0][0]):
        step(model, optimizer, number)
    torch.testing.assert_close(results, [(steps, model.state_dict())] * 2)


def test_the_job_trains_on_fewer_while_a_host_cools_down():
    results, _ = run_elastic(
        lambda: train(lambda state: state.epoch == 1, at(4, [0, 2], kill)),
        3,
        min_ranks=1,
        cooldown_range=(600, 600),
    )
    check(results)
    assert [(r["worker"], r["sizes"]) for r in results] == [(1, [3, 1])]


def test_the_timeline_outlives_rank_0(tmp_path):
    def late_kill():
        time.sleep(1)  # Events are written four times a second.
        kill()

    def work():
        train(lambda _: True, at(3, [0], late_kill))
        roundel.shutdown()  # As an exit would. These workers are killed when they return.

    settings = {"timeline": tmp_path / "trace.json"}
    run_elastic(work, 2, settings=settings)
    names = [event["name"] for event in json.loads(settings["timeline"].read_text())]
    assert names.count("allreduce.elastic sync") == 4  # On two ranks, in two generations.


def test_hosts_come_and_go_with_no_step_lost(tmp_path):
    offer, script = tmp_path / "hosts", tmp_path / "discover hosts.sh"
    script.write_text(f"cat '{offer}'\n")  # A shell runs a script that has no #! line.
    script.chmod(0o755)
    offer.write_text("a:1\n")

    def change(state):
        later = "c:1\n" if 3 in state.sizes else "a:1\r\nb # two slots\r\n"
        if roundel.rank() == 0 and offer.read_bytes().decode() != later:
            (tmp_path / "next").write_text(later)
            (tmp_path / "next").rename(offer)
        time.sleep(0.02)

    def finished(state):
        return os.environ["ROUNDEL_HOSTNAME"] == "c" and roundel.size() == 1

    results, _ = run_elastic(
        lambda: train(finished, change),
        1,
        max_ranks=4,
        discovery_script=str(script),
        slots_per_host=2,
    )
    check(results)  # Although no worker that began the job is left.
    assert [result["worker"] for result in results] == [3]


@pytest.mark.parametrize(
    ("trouble", "wishes", "words"),
    [
        (at(2, [0, 1], kill), {"min_ranks": 1}, "No worker that held the state is left.*SIGKILL"),
        (at(2, range(1, 99), fail), {"min_ranks": 2}, "(?s)keep failing.*bad batch"),
        (at(2, [1], kill), {"min_ranks": 1, "reset_limit": 0}, "reset-limit"),
        (
            at(2, [1], kill),
            {"min_ranks": 2, "cooldown_range": (99, 99)},
            "has 1 workers and needs 2",
        ),
        (at(2, [1], lambda: roundel.barrier()), {"min_ranks": 1}, "Error: "),
    ],
    ids=["all die", "a bug", "reset limit", "too few", "a mistake"],
)
def test_a_job_that_cannot_go_on_says_why(trouble, wishes, words):
    settings = {"elastic_timeout": 5} if "cooldown_range" in wishes else {}
    with pytest.raises(LaunchError, match=words):
        run_elastic(lambda: train(lambda state: True, trouble), 2, settings=settings, **wishes)


def test_sharded_layers_go_back_to_their_last_checkpoint(tmp_path):
    features, labels = torch.randn(6, 4, dtype=torch.double), torch.arange(6)

    def work():
        roundel.init()
        torch.manual_seed(0)
        head = roundel.nn.ShardedClassifier(4, 11, dtype=torch.double)
        optimizer = roundel.DistributedOptimizer(torch.optim.Adam(head.parameters(), 0.1), head)
        with pytest.raises(ValueError, match=r"cannot hold ShardedClassifier.*checkpoint\.load"):
            roundel.elastic.TorchState(head, optimizer)

        @roundel.elastic.run
        def loop(state):
            done = 0
            if (tmp_path / "last").exists():
                done = roundel.checkpoint.load(tmp_path / "last", head, optimizer)
            for step in range(done, 6):
                if (step, worker()) == (3, 1):
                    kill()
                own = slice(roundel.rank(), None, roundel.size())
                optimizer.zero_grad()
                (loss := head(features[own], labels[own])).backward()
                optimizer.step()
                if step % 2:
                    roundel.checkpoint.save(tmp_path / "last", head, optimizer, extra=step + 1)
                    state.commit()
            return loss.item()

        return loop(roundel.elastic.ObjectState())

    interrupted, _ = run_elastic(work, 3, min_ranks=2, cooldown_range=(600, 600))
    (tmp_path / "last").rename(tmp_path / "earlier")
    (whole,), _ = run_elastic(work, 1, min_ranks=1)
    assert interrupted == [pytest.approx(whole)] * 2


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.long)])
def test_soak_of_kills_at_random_moments(tmp_path, kills):
    choice, log = random.Random(kills), {"killed": 0, "due": None}

    def note_holder(state):
        (tmp_path / f"holds{worker()}").touch()

    def on_poll(pool):
        holders = [name for name in pool.running if (tmp_path / f"holds{name}").exists()]
        if holders and log["killed"] < kills and time.monotonic() > (log["due"] or 0):
            alive = [name for name in pool.running if not (tmp_path / f"dead{name}").exists()]
            safe = [name for name in alive if set(holders) & set(alive) - {name}]
            if safe:  # Starting, regrouping and syncing workers are fair game too.
                pool.signal(signal.SIGKILL, victim := choice.choice(safe))
                (tmp_path / f"dead{victim}").touch()
                log.update(killed=log["killed"] + 1, due=time.monotonic() + choice.uniform(0, 0.8))
        elif log["killed"] == kills and time.monotonic() > log["due"] + 0.5:
            (tmp_path / "enough").touch()

    def finished(state):
        return (tmp_path / "enough").exists() and roundel.size() == 4

    def slowly(state):
        note_holder(state)
        time.sleep(0.01)

    results, _ = run_elastic(
        lambda: train(finished, slowly), 4, hosts={"a": 2, "b": 2}, min_ranks=1, on_poll=on_poll
    )
    check(results)
    assert log["killed"] == kills and len(results) == 4
