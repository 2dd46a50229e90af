"""Workers that freeze are dropped, whatever they were doing. Slow and suspended ones are not."""

import ctypes
import itertools
import os
import random
import re
import signal
import sys
import time

import pytest

import roundel
from roundel._launch.options import LaunchError
from tests.elastic.training import check, train, worker
from tests.support.forked import run_elastic

QUICK = {"peer_timeout": 1.5, "elastic_timeout": 60}
# Functions that every worker passes through, from before its first init() to its shutdown.
STAGES = ["init", "next_generation", "own_info", "_open_channels", "assemble"]
STAGES += ["sync", "commit", "close"]


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_in(stage, later):
    """Freeze when Roundel's function `stage` has been entered, and `later` calls after that."""
    calls = []

    def count(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("roundel.")
        if event == "call" and (calls or (ours and frame.f_code.co_name == stage)):
            calls.append(None)
            if len(calls) > later:
                freeze()

    sys.setprofile(count)


def dropped(pool):
    return sorted(map(int, re.findall(r"worker (\d+) gives no sign", "\n".join(pool.said))))


@pytest.mark.long
@pytest.mark.parametrize("rounds", [1, 8])
def test_workers_freeze_at_seeded_points_and_the_rest_go_on(rounds):
    choice = random.Random(rounds)
    points = [(stage, choice.randrange(12 * (n + 1))) for n in range(rounds) for stage in STAGES]
    choice.shuffle(points)
    victims = dict(zip([0, *range(2, len(points) + 1)], points, strict=True))

    def work():
        steps = itertools.count(1)

        def come_round_again(state):
            if worker() in victims and next(steps) % 3 == 0:
                raise roundel.PeerLostError("This worker has yet to reach its point.")

        def finished(state):
            workers = roundel.allgather_object(worker())
            return len(workers) == 4 and victims.keys().isdisjoint(workers)

        if worker() in victims:
            freeze_in(*victims[worker()])
        return train(finished, come_round_again)

    results, pool = run_elastic(work, 4, hosts={"a": 2, "b": 2}, min_ranks=1, settings=QUICK)
    check(results, seeds=(0, 1))
    assert dropped(pool) == sorted(victims) and results[0]["worker"] == 1


@pytest.mark.long
@pytest.mark.parametrize("stage", ["own_info", "DistributedOptimizer"])
def test_the_first_generation_loses_a_worker_before_training(stage):
    def work():
        if worker() == 0:
            freeze_in(stage, 0)
        return train(lambda state: True)

    results, pool = run_elastic(work, 2, min_ranks=2, settings=QUICK)
    check(results, seeds=[1])
    assert [result["worker"] for result in results] == [1, 2] and dropped(pool) == [0]


def counting(trouble, steps=6):
    roundel.init()

    @roundel.elastic.run
    def loop(state):
        while state.step < steps:
            trouble(state.step)
            state.step += 1
            state.commit()
        return worker()

    return loop(roundel.elastic.ObjectState(step=0))


def test_a_freeze_is_seen_although_a_death_ends_the_generation_first():
    def trouble(step):
        if (step, worker()) == (3, 1):
            freeze()
        if (step, worker()) == (3, 2):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)

    results, pool = run_elastic(lambda: counting(trouble), 3, min_ranks=1, settings=QUICK)
    assert results[0] == 0 and dropped(pool) == [1]


@pytest.mark.long
def test_peers_report_a_freeze_that_the_host_cannot_see():
    def work():
        return counting(lambda step: (step, worker()) == (3, 1) and freeze())

    def blind(pool):
        pool.find_stopped = lambda host: None

    results, pool = run_elastic(work, 2, min_ranks=2, settings=QUICK, on_poll=blind)
    assert results == [0, 2] and dropped(pool) == [1]


@pytest.mark.long
def test_workers_that_freeze_after_the_training_do_not_hold_up_the_end():
    def work():
        return counting(lambda step: None) == 1 or freeze()

    results, pool = run_elastic(work, 3, min_ranks=1, settings=QUICK)
    assert results == [True] and dropped(pool) == [0, 2]


@pytest.mark.long
@pytest.mark.parametrize("workers", [1, 2])
def test_the_job_fails_if_all_stay_frozen(workers):
    settings = QUICK | {"elastic_timeout": 5}
    with pytest.raises(LaunchError, match="No worker that held the state is left"):
        run_elastic(lambda: counting(lambda _: freeze()), workers, min_ranks=1, settings=settings)


@pytest.mark.long
def test_slow_workers_and_a_suspended_job_are_left_alone(tmp_path):
    def hold_the_gil():
        ctypes.PyDLL(None).sleep(3)

    def trouble(step):
        if (step, worker()) == (1, 0):
            hold_the_gil()
        if step == 3:
            (tmp_path / "suspend").touch()
            time.sleep(1)

    def work():
        if worker() == 1:
            hold_the_gil()  # As a long import does.
        return counting(trouble)

    suspended_at = []

    def suspend_and_resume(pool):
        if not suspended_at and (tmp_path / "suspend").exists():
            suspended_at.append(time.monotonic())
        for name in pool.running if suspended_at else ():
            waited = time.monotonic() - suspended_at[0] - 0.4 * int(name)  # One host is later.
            pool.signal(signal.SIGSTOP if waited < 4 else signal.SIGCONT, name)

    hosts = {"a": 1, "b": 1}
    results, pool = run_elastic(work, 2, hosts=hosts, settings=QUICK, on_poll=suspend_and_resume)
    assert results == [0, 1] and not dropped(pool)


def test_the_launcher_sees_a_freeze_behind_a_wrapper_script_before_init(launch, tmp_path):
    (tmp_path / "job.sh").write_text(
        """[ "$ROUNDEL_RANK" = 0 ] && sh -c 'kill -STOP $$'\necho "$ROUNDEL_RANK ran"\n"""
    )
    words = ["roundel", "run", "-np", 1, "--min-np", 1, "sh", "job.sh"]
    job = launch(*words, env={"ROUNDEL_PEER_TIMEOUT": "0.5"})
    (line,) = job.succeed()
    assert line.endswith("1 ran") and "worker 0 gives no sign of life" in job.stderr
