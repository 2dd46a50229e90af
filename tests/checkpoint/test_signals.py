"""A signal to any rank makes all finish one step, save and exit."""

import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import roundel
from roundel import checkpoint
from roundel.checkpoint import CheckpointError
from tests.support.c10d import default_group
from tests.support.checkpoints import backward, new_run, saver_for, take_step, train
from tests.support.logs import logged

SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1


def stopped(folder, run, before_step, until=10**6):
    """The exit status and the step of a run that a signal ends."""
    saver = saver_for(folder, run)
    saver.resume()
    with pytest.raises(SystemExit) as caught, saver:
        train(run, saver, until, before_step)
    saver.close()
    assert (folder / f"step-{saver.steps:08d}").is_dir()
    return caught.value.code, saver.steps


def stop_and_resume(folder, rank, size, build):
    """Each signal goes to another rank. Returns where the run stopped."""
    before, stops = list(map(signal.getsignal, SIGNALS)), []
    with saver_for(folder / "unbroken", run := build(0)) as saver:
        expected = train(run, saver, 9)
    for turn, number in enumerate(SIGNALS):

        def send(step, turn=turn, number=number):
            if (step, rank) == (3 * turn + 1, turn % size):
                signal.raise_signal(number)

        stops.append(stopped(folder, build(turn), send))
        assert stops[-1] in [(128 + number, 3 * turn + late) for late in (1, 2)]
    with saver_for(folder, run := build(3)) as saver:
        assert saver.resume() and train(run, saver, 9) == expected
    assert list(map(signal.getsignal, SIGNALS)) == before
    return stops


@pytest.mark.parametrize("layout", [1, "aab"])
def test_with_a_distributed_optimizer(ranks, tmp_path, layout):
    work = lambda: stop_and_resume(tmp_path, roundel.rank(), roundel.size(), new_run)  # noqa: E731
    first, *others = ranks(layout).run(work)
    assert all(other == first for other in others)


def test_with_no_job(ranks, tmp_path):
    ranks(1, init=False).run(stop_and_resume, tmp_path, 0, 1, new_run)


@pytest.mark.parametrize(("backend", "init"), [("roundel", False), ("gloo", True)])
def test_under_ddp(ranks, tmp_path, backend, init):
    def build(seed):
        run = new_run(seed, wrap=False)
        torch.manual_seed(10 * seed + dist.get_rank())
        run.model = nn.parallel.DistributedDataParallel(run.model)
        return run

    def work():
        with default_group(backend):
            init or roundel.shutdown()
            stops = stop_and_resume(tmp_path, dist.get_rank(), 2, build)
            if init:
                roundel.shutdown()
                with pytest.raises(CheckpointError, match=r"Call roundel\.init"):
                    saver_for(tmp_path, build(0), signals=()).step()
            return stops

    first, second = ranks(2).run(work)
    assert first == second


def test_ranks_that_run_far_apart_stop_at_one_step(ranks, tmp_path):
    def work(seed):
        """Nothing but the signal holds these ranks together."""
        rank, draw = roundel.rank(), random.Random(seed)
        senders, at = draw.sample(range(3), draw.randint(1, 3)), draw.randint(1, 9)
        saver = checkpoint.Checkpointer(tmp_path / str(seed), nn.Linear(1, 1))
        draw.seed(seed * 3 + rank)
        with pytest.raises(SystemExit), saver:
            while True:
                time.sleep(draw.choice([0, 0.001, 0.003]))
                if saver.steps == at and rank in senders:
                    signal.raise_signal(signal.SIGTERM)
                saver.step()
        saver.close()
        return saver.steps

    job = ranks(3)
    for seed in range(6):
        assert len(set(job.run(work, seed))) == 1


def test_a_long_step_is_the_last_and_other_steps_send_nothing(ranks, tmp_path):
    def work():
        engine = roundel.global_process_set._engine
        with saver_for(tmp_path / "quiet", run := new_run(), every_seconds=1000) as saver:
            before = engine.rounds_done
            for _ in range(50):
                saver.step()
            assert engine.rounds_done == before

        def send(step):
            if step == 2 and roundel.rank() == 1:
                signal.raise_signal(signal.SIGUSR1)
                time.sleep(1)
            roundel.barrier()

        return stopped(tmp_path, run, send)

    assert ranks(2).run(work) == [(128 + signal.SIGUSR1, 2)] * 2


def test_a_signal_after_the_last_step_and_the_script_s_own_handler(ranks, tmp_path):
    def work():
        calls = []
        before = signal.signal(signal.SIGUSR1, lambda *_: calls.append(os.listdir(tmp_path)))
        saver = saver_for(tmp_path, run := new_run())
        with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)), saver:
            train(run, saver, 2)
            roundel.rank() and signal.raise_signal(signal.SIGUSR1)
        saver.close()
        signal.signal(signal.SIGUSR1, before)
        return calls

    assert ranks(2).run(work) == [[], [["step-00000002"]]]


def test_a_second_ctrl_c_a_forked_child_and_a_forgotten_checkpointer(ranks, tmp_path):
    def work():
        saver = saver_for(tmp_path, run := new_run())
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # As a launcher repeats it.
        time.sleep(1.05)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        saver = saver_for(tmp_path, run)
        del saver
        gc.collect()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        saver_for(tmp_path, run).close()
        with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match=r"signals=\(\)"):
            pool.submit(saver_for, tmp_path, run).result()

    ranks(1, init=False).run(work)


def test_a_save_after_keyboard_interrupt_works_or_says_why_not(fresh_ranks, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def save_after(action, run):
        try:
            action()
        except KeyboardInterrupt:
            checkpoint.save(tmp_path, run.model, run.optimizer)

    def work():
        take_step(run := new_run())
        save_after(interrupt, run)
        backward(run)
        with logged() as messages, run.optimizer.register_step_post_hook(interrupt):
            save_after(run.optimizer.step, run)
        assert any("a part of that update" in message for message in messages)

        backward(run)
        with pytest.raises(CheckpointError, match=r"(?s)Use .*Checkpointer.*Replicas differ"):
            save_after(lambda: interrupt(roundel.rank() and run.optimizer.step()), run)

        def wait_alone():
            if roundel.rank():
                time.sleep(1)
                interrupt()
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            roundel.barrier()

        with pytest.raises(CheckpointError, match=r"inside a collective. Use .*Checkpointer"):
            save_after(wait_alone, run)

    fresh_ranks(2).run(work)
    checkpoint.load(tmp_path, new_run().model)
