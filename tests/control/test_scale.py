"""What the control plane costs as a job grows, and its routing under random losses."""

import random

import pytest

from roundel._control.plane import Disconnected, Received
from roundel._health.deadlock import as_ranges, members
from tests.support import large_job, simulation


@pytest.mark.parametrize("seed", range(12))
def test_the_living_get_each_message_once_and_in_order_whoever_dies_or_is_away(seed):
    choice = random.Random(seed)
    hosts = [str(choice.randrange(choice.choice([3, 40]))) for _ in range(choice.randrange(4, 60))]
    job = simulation.Simulation(simulation.table_of(hosts))
    talkers, sent = choice.sample(range(len(hosts)), 3), []
    for number in range(250):
        sender, target = choice.sample(talkers, 2)
        watcher = job.routers[choice.choice(list(job.routers))]
        victim = choice.choice([watcher.tree.root(), *watcher.outboxes])
        if (luck := choice.random()) < 0.05 and victim not in talkers:
            job.routers.pop(victim, None)
        elif luck < 0.1 and watcher.tree.leads(victim):
            watcher.announce("away", [victim])
        elif luck < 0.3:
            job.routers[sender].broadcast({"all": number})
            sent += [(sender, other, {"all": number}) for other in talkers if other != sender]
        else:
            job.routers[sender].send(target, {"one": number})
            sent.append((sender, target, {"one": number}))
        for rank in choice.choices(list(job.routers), k=12):
            job.routers[rank].repair()
            if peers := list(job.routers[rank].outboxes):
                job.step(rank, choice.choice(peers), most=choice.randrange(20))
    job.settle()
    dead = [rank for rank in range(len(hosts)) if rank not in job.routers]
    for rank, router in job.routers.items():
        assert sorted(e.rank for e in router.events if isinstance(e, Disconnected)) == dead
        assert not router.unacknowledged and not router.tree.away - set(dead)
        got = [event for event in router.events if isinstance(event, Received)]
        for sender in talkers if rank in talkers else ():
            for kind in ("all", "one"):
                assert [m for s, m in got if s == sender and kind in m] == [
                    m for s, t, m in sent if (s, t) == (sender, rank) and kind in m
                ]


@pytest.mark.parametrize("count", [2, 3, 5, 8, 13])
def test_any_number_of_leaders_agree_and_gather(count):
    choice = random.Random(count)
    messages = [choice.randbytes(choice.choice([0, 9, 496, 3000])) for _ in range(count)]

    def work(leaders, index):
        assert leaders.agree(b"same", True)
        for odd in range(count):
            assert not leaders.agree(b"ab" if index == odd else b"ba", True)
            assert not leaders.agree(b"same", index != odd)
        return leaders.allgather(messages[index])

    assert simulation.among_leaders(count, work)[0] == [messages] * count


def test_a_report_spells_any_group_and_an_even_one_briefly():
    choice = random.Random(0)
    for _ in range(200):
        ranks = choice.sample(range(12), choice.randrange(1, 12))
        assert members({"ranks": as_ranges(ranks)}) == ranks
    assert as_ranges(range(3, 8000, 8)) == [[3, 8, 1000]]


@pytest.mark.parametrize("size", [128, pytest.param(1024, marks=pytest.mark.long)])
def test_eight_times_the_ranks_cost_the_busiest_little_more(size):
    small, large = simulation.measure(size), simulation.measure(8 * size)
    for figures in (small, large):
        assert figures["control connections of a rank that is no leader"] == 1
        assert figures["control connections of the busiest leader"] <= 24
        assert figures["store requests of a rank"] == 3
    for unit in ("messages", "bytes"):
        for name, most in [
            ("start-up, busiest rank", 8),
            ("round, busiest rank", 2),
            ("stall, all ranks", 16),  # Reports also pass through one more level.
        ]:
            assert large[f"{name}: {unit}"] <= most * small[f"{name}: {unit}"], name


@pytest.mark.long
def test_128_real_ranks_start_reduce_and_name_a_deadlock_and_a_killed_leader():
    figures = large_job.exercise(128)
    assert figures["TCP connections of another rank, median"] == 2  # The store and its leader.
