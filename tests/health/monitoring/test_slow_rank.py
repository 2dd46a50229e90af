"""The warning about a slow rank: its statistics on made-up times, and then real jobs."""

import itertools
import multiprocessing
import random
import time

import pytest
import torch

import horovod.torch as hvd
import roundel
from roundel._health.monitoring.slow_rank import Step, describe, find_slow_rank, summarise
from roundel._health.monitoring.steps import PERIOD, TIMED
from tests.support.c10d import default_group
from tests.support.slow_rank import network, train, train_wrapped

PHASES = ["before", "backward", "after"]


def simulate(seed, size, steps, extra, noise=0.03):
    """The first step at which a rank is named, and the verdict. A usual step takes 100 ms.

    `extra(rank, step)` gives the seconds to add to each phase. One step in ten is disturbed.
    """
    rng, history = random.Random(seed), {rank: [] for rank in range(size)}

    def one(rank, step):
        scale = rng.gauss(1, noise) + (rng.random() < 0.1) * rng.expovariate(2)
        parts = [scale * a + b for a, b in zip((0.03, 0.06, 0.01), extra(rank, step), strict=True)]
        return Step(*parts, whole=sum(parts) + 0.01)

    for end in range(PERIOD, steps + 1, PERIOD):
        for rank, windows in history.items():
            windows.append(summarise([one(rank, step) for step in range(end - TIMED, end)]))
        if slow := find_slow_rank(history):
            return end, slow
    return None, None


@pytest.mark.parametrize("seed", range(12))
def test_a_rank_that_becomes_a_tenth_slower_is_named_within_200_steps(seed):
    rng = random.Random(seed)
    size, onset, phase = rng.choice([2, 3, 8, 33]), rng.randrange(300), seed % 3
    culprit = rng.randrange(size)

    def extra(rank, step):
        return [0.01 * (rank == culprit and step >= onset and phase == i) for i in range(3)]

    step, slow = simulate(seed, size, onset + 200, extra)
    assert slow and step > onset and (slow.rank, slow.others) == (culprit, [])
    text = describe(slow, "node7")
    assert f"rank {culprit} on node7" in text
    said = [f"ms {where} backward" in text for where in ("before", "in", "after")]
    assert said == [phase == i for i in range(3)]
    assert 5 <= int(text.split("costs the job ")[1].split("%")[0]) <= 11


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.2])
@pytest.mark.parametrize("size", [2, 5])
def test_even_ranks_are_never_named(size, noise):
    assert simulate(size, size, 10_000, lambda *_: (0, 0, 0), noise) == (None, None)


def test_none_of_a_thousand_even_ranks_is_named():
    assert simulate(0, 1000, 200, lambda *_: (0, 0, 0), 0.1) == (None, None)


@pytest.mark.parametrize("every", [3, 4, 8, 10, 40, 100])
def test_a_rank_that_logs_or_saves_now_and_then_is_not_named(every):
    def extra(rank, step):
        return (rank == 0 and step % every == every - 1) * 2.0, 0, 0

    assert simulate(every, 2, 2000, extra) == (None, None)


def test_a_slow_spell_is_not_steady():
    def extra(rank, step):
        return 0.2 * (rank == 1 and 700 < step < 800), 0, 0

    assert simulate(0, 3, 1600, extra) == (None, None)


@pytest.mark.parametrize(("whole", "named"), [(0.002, True), (0.006, False)])
def test_a_little_more_work_after_a_long_wait_is_put_down_to_cold_caches(whole, named):
    steps = [Step(own, 0, 0, whole) for own in (0.0014, 0.0018)]
    history = {rank: [summarise([step] * TIMED)] * 4 for rank, step in enumerate(steps)}
    assert bool(find_slow_rank(history)) == named


@pytest.mark.parametrize(("slow_windows", "named"), [(6, False), (13, True)])
def test_short_steps_must_be_slow_for_longer(slow_windows, named):
    even, slow = (summarise([Step(own, 0, 0, 0.006)] * TIMED) for own in (0.003, 0.005))
    history = {0: [even] * 16, 1: [even] * (16 - slow_windows) + [slow] * slow_windows}
    assert bool(find_slow_rank(history)) == named


def test_noise_only_delays_the_warning():
    _, slow = simulate(0, 4, 2000, lambda rank, _: (0.01 * (rank == 2), 0, 0), noise=0.1)
    assert slow.rank == 2


def test_the_ranks_of_a_slow_host_are_named_together():
    _, slow = simulate(0, 16, 200, lambda rank, _: (0, 0.02 * (4 <= rank < 8), 0))
    assert sorted([slow.rank, *slow.others]) == [4, 5, 6, 7]


def sleeping(slow_phase, extra=0.0015):
    """Steps of 10 ms, to which rank 1 adds `extra`."""

    def pause(phase):
        seconds = 0.01 * (phase == "before") + extra * (phase == slow_phase) * (roundel.rank() == 1)
        if seconds:
            time.sleep(seconds)

    return pause


def test_a_real_job_names_its_slow_rank_once(ranks):
    (warning,), *others = ranks("aba").run(lambda: train_wrapped(200, sleeping("backward")))
    assert "rank 1 on b is slow" in warning and "ms in backward" in warning
    assert others == [[], []]


@pytest.mark.long
@pytest.mark.parametrize(("phase", "words"), [("before", "ms before"), ("after", "ms after")])
def test_other_collectives_in_a_horovod_script_do_not_hide_it(ranks, phase, words):
    def work():
        def pause(where):
            sleeping(phase)(where)
            hvd.allreduce(torch.ones(1), name=where)

        model = network(lambda _: None)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        return train(model, optimizer, 400, pause)

    (warning,), _ = ranks(2).run(work)
    assert "rank 1 on" in warning and words in warning


@pytest.mark.long
def test_it_is_named_under_ddp(ranks):
    def work():
        with default_group("roundel"):
            model = torch.nn.parallel.DistributedDataParallel(network(pause := sleeping("after")))
            return train(model, torch.optim.SGD(model.parameters(), 0.01), 200, pause)

    (warning,), _ = ranks(2).run(work)
    assert "rank 1 on" in warning and "backward" not in warning


def burn(seed):
    rng = random.Random(seed)
    while True:
        sum(range(rng.randrange(100_000_000)))
        time.sleep(rng.random())


@pytest.mark.long
def test_ten_thousand_even_steps_on_a_busy_machine_raise_no_alarm(ranks):
    def work():
        matrix, steps = torch.randn(220, 220), itertools.count()

        def pause(phase):
            matrix @ matrix
            if phase == "after" and roundel.rank() == 0 and next(steps) % 10 == 0:
                time.sleep(0.005)  # It logs.

        return train_wrapped(10_000, pause)

    fork = multiprocessing.get_context("fork")
    burners = [fork.Process(target=burn, args=[seed]) for seed in range(fork.cpu_count() // 2 + 1)]
    try:
        for burner in burners:
            burner.start()
        assert ranks(2).run(work) == [[], []]
    finally:
        for burner in burners:
            burner.kill()
