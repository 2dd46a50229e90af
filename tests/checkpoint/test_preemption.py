"""Whole runs, with dropout and a loader's workers, that are stopped anywhere and resumed."""

import collections
import contextlib
import os
import random
import shutil
import signal
import sys
import time

import psutil
import pytest
import torch
from torch import nn

import roundel
from roundel.checkpoint import Checkpointer
from tests.support import checkpoints
from tests.support.forked import run_elastic
from tests.support.launcher import is_gone, wait_until
from tests.support.loading import Augmented, forked
from tests.support.ranks import Ended, Pool

SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1


def train(folder, until=10**9, dropout=0.2, workers=2, after_step=lambda steps: None):
    """The weights after step `until`, and the samples that this rank has trained on."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 31), nn.Tanh(), nn.Dropout(dropout), nn.Linear(31, 1))
    optimizer = torch.optim.AdamW(model.double().parameters(), lr=0.01)
    roundel.DistributedOptimizer(optimizer, model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    torch.manual_seed(roundel.rank())
    loader = roundel.DataLoader(Augmented(43), global_batch_size=7, shuffle=True, **forked(workers))
    objects, samples = {"loader": loader, "schedule": schedule}, collections.defaultdict(list)
    with Checkpointer(folder, model, optimizer, every_steps=3, keep=2, **objects) as saver:
        saver.resume()
        for _ in loader.epochs(10**9):
            for numbers, noise in loader:
                optimizer.zero_grad()
                loss = (model(noise[:, None])[:, 0] - numbers / 43).square().mean()
                (loss * loader.weight).backward()
                optimizer.step()
                samples[saver.steps] = numbers.tolist() if loader.weight else []
                saver.step()
                after_step(saver.steps)
                if saver.steps == until:
                    return [p.detach() for p in model.parameters()], samples
            schedule.step()


def newest(folder):
    return max(int(path.name[5:]) for path in folder.glob("step-*"))


def test_another_number_of_ranks_goes_on_with_the_same_batches(ranks, tmp_path):
    def run(size, folder, until):
        weights, samples = zip(*ranks(size).run(train, folder, until, 0.0, 0), strict=True)
        return weights[0], {n: [x for own in samples for x in own[n]] for n in samples[0]}

    expected, batches = run(1, tmp_path / "unbroken", 18)
    seen = run(2, tmp_path / "run", 3)[1] | run(3, tmp_path / "run", 12)[1]
    weights, last = run(1, tmp_path / "run", 18)
    assert seen | last == batches and min(last) == 12
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)


def _live(folder, started):
    os.setpgid(0, 0)  # So that a signal can reach the rank and its workers at once.
    try:
        train(folder, after_step=lambda _: started.touch())
    except SystemExit as stop:
        os._exit(stop.code)


@pytest.mark.long
def test_a_hundred_signals_and_kills_change_no_bit(ranks, tmp_path):
    draw, folder, started = random.Random(0), tmp_path / "run", tmp_path / "started"
    for _ in range(100):
        with contextlib.closing(Pool()) as pool:
            (job := pool.job(2)).start(_live, folder, started)
            pids = [worker.process.pid for worker in job.workers]
            wait_until(started.exists)
            time.sleep(draw.uniform(0, 0.15))
            loaders = [child.pid for pid in pids for child in psutil.Process(pid).children()]
            number = draw.choice([*SIGNALS, signal.SIGKILL, signal.SIGKILL])
            send = draw.choice([os.kill, os.killpg])
            for pid in draw.sample(pids, draw.randint(1, 2)):
                send(pid, number)
            outcomes = job.collect()
            assert number == signal.SIGKILL or outcomes == [Ended(128 + number)] * 2
        wait_until(lambda loaders=loaders: all(map(is_gone, loaders)))
        started.unlink()
    until = newest(folder) + 5
    assert until > 200
    resumed, unbroken = (ranks(2).run(train, x, until) for x in (folder, tmp_path / "unbroken"))
    torch.testing.assert_close(resumed[1][0], unbroken[1][0], rtol=0, atol=0)
    assert len(os.listdir(folder)) == 2


@pytest.mark.long
def test_under_the_launcher_whoever_gets_the_signal(launch, ranks, tmp_path):
    script = """
import os, roundel
from tests.checkpoint.test_preemption import train
roundel.init()
train("run", after_step=lambda step: print("pid", os.getpid(), flush=True))
"""
    for target, number in [
        ("launcher", signal.SIGTERM),
        ("group", signal.SIGINT),
        ("rank", signal.SIGUSR1),
        ("everyone", signal.SIGTERM),  # As Slurm does it.
    ]:
        job = launch("roundel", "run", "-np", 2, sys.executable, "-c", script)
        job.wait_for("pid", 10)
        rank = int(job.stdout.splitlines()[0].split()[-1])
        pids = {"launcher": [job.pid], "group": [-job.pid], "rank": [rank]}
        for pid in pids.get(target, [job.pid, *job.tree()]):
            with contextlib.suppress(ProcessLookupError):  # A loader's worker may have ended.
                os.kill(pid, number)
        assert job.wait() == 128 + number, job.stderr
        assert f"Saved run/step-{newest(tmp_path / 'run'):08d}" in job.stderr
        assert "Traceback" not in job.stderr and "UserWarning" not in job.stderr
    until = newest(tmp_path / "run") + 2
    resumed, unbroken = (ranks(2).run(train, tmp_path / x, until) for x in ("run", "unbroken"))
    torch.testing.assert_close(resumed[0][0], unbroken[0][0], rtol=0, atol=0)


@pytest.mark.long
def test_an_elastic_job_loses_a_rank_during_a_save_and_goes_on_saving(tmp_path):
    def work(until):
        roundel.init()
        run = checkpoints.new_run()
        saver = checkpoints.saver_for(tmp_path, run, every_steps=2, keep=1, signals=())

        @roundel.elastic.run
        def loop(state):
            if saver.steps == 0:
                saver.resume()
            first = saver.steps
            while saver.steps < until:
                checkpoints.take_step(run)
                doomed = (saver.steps, os.environ["ROUNDEL_RANK"]) == (3, "1")
                with checkpoints.slow_disk() if doomed else contextlib.nullcontext():
                    saver.step()
                    doomed and os.kill(os.getpid(), signal.SIGKILL)
                state.commit()
            saver.close()
            return first

        objects = {"schedule": run.schedule, "saver": saver}
        return loop(roundel.elastic.TorchState(run.model, run.optimizer, **objects))

    assert min(run_elastic(lambda: work(8), 3, min_ranks=2)[0]) >= 3
    assert os.listdir(tmp_path) == ["step-00000008"]
    assert run_elastic(lambda: work(10), 2, min_ranks=2)[0] == [8, 8]


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"shard": "state", "backward_passes_per_step": 3},
        {"shard": "gradients"},
        {"shard": "gradients", "shard_within": "host", "compression": "int4"},
        {"compression": "int8"},
        {"every": 2, "compression": "int4"},
    ],
    ids=str,
)
def test_a_signal_during_an_accumulation_with_each_way_of_training(ranks, tmp_path, options):
    def work(folder, signal_at):
        run = checkpoints.new_run(wrap=False)
        wrap = roundel.DiLoCo if "every" in options else roundel.DistributedOptimizer
        compression = getattr(roundel.Compression, options.get("compression", "none"))
        wrap(run.optimizer, run.model, **options | {"compression": compression})
        saver = checkpoints.saver_for(tmp_path / folder, run, every_steps=4, keep=None)
        saver.resume()
        with contextlib.suppress(SystemExit):
            while saver.steps < 21:
                checkpoints.backward(run)
                if saver.steps % 3 == 2:
                    run.optimizer.step()
                    run.optimizer.zero_grad()
                if (saver.steps, roundel.rank()) == (signal_at, 1):
                    signal.raise_signal(signal.SIGTERM)
                saver.step()
        saver.close()
        return saver.steps, [p.tolist() for p in run.model.parameters()]

    expected = ranks("aabb").run(work, "unbroken", None)
    (stop,) = {steps for steps, _ in ranks("aabb").run(work, "run", 12)}
    assert stop == 15 or (stop == 18 and "every" in options)  # Under DiLoCo a rank may be ahead.
    assert sorted(int(name[5:]) for name in os.listdir(tmp_path / "run")) == [6, 9, 12, stop]
    assert ranks("aabb").run(work, "run", None) == expected
    shutil.rmtree(tmp_path / "unbroken" / "step-00000021")  # The one before was a background save.
    assert ranks("aabb").run(work, "unbroken", None) == expected
