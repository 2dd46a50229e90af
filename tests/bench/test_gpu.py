"""The parts of the GPU benchmarks that need no GPU."""

import random

import pytest

from roundel._bench import cluster, traffic


@pytest.mark.parametrize("gpus", [16, 64, pytest.param(1024, marks=pytest.mark.long)])
@pytest.mark.parametrize("case", traffic.CASES)
def test_a_host_sends_each_other_host_only_its_share(gpus, case):
    hosts, passes = gpus // 8, 2 if case.endswith("allreduce") else 1
    for elements in (2**19, 3 * 2**24):
        payload = 2 * elements
        assert traffic.bytes_leaving(gpus, case, elements) == passes * payload * (hosts - 1) / hosts


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_is_tried_and_none_twice_in_a_round(seed):
    chance = random.Random(seed)
    hosts = chance.choices("abcde"[: 1 + seed % 5], k=chance.randint(2, 40))
    rounds = [[rank for pair in pairs for rank in pair] for pairs in cluster.pair_rounds(hosts)]
    assert all(len(set(ranks)) == len(ranks) for ranks in rounds) and len(rounds) < 8
    assert set().union(*rounds) == set(range(len(hosts)))


def findings(hosts, is_slow):
    pairs = [pair for pairs in cluster.pair_rounds(hosts) for pair in pairs]
    usual = {(a, b): 300e9 if hosts[a] == hosts[b] else 40e9 for a, b in pairs}
    return cluster.find_slow({p: s / 4 if is_slow(*p) else s for p, s in usual.items()}, hosts)


def test_a_slow_pair_or_host_is_named():
    hosts = "xxxxyyyyzzzz"
    assert not findings(hosts, lambda a, b: False)
    (text,) = findings(hosts, lambda a, b: (a, b) == (5, 6))
    assert "rank 5 (on y) and rank 6 (on y) carries 75.00 GB/s" in text and "reach 300.00" in text
    (text,) = findings(hosts, lambda a, b: hosts[a] != hosts[b] == "z")
    assert "the links of z carry 10.00 GB/s, where links between hosts" in text
