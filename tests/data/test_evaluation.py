import math
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import roundel
from roundel import MismatchError, ShardSampler, average_metrics


def _is_partition(shares, length):
    sizes = [len(share) for share in shares]
    flat = [index for share in shares for index in share]
    return sorted(flat) == list(range(length)) and max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("set_epoch", [False, True])
def test_ten_samples_on_four_ranks_are_counted_once_and_change_order(ranks, set_epoch):
    def work():
        sampler = ShardSampler(range(10), shuffle=True)
        loader = DataLoader(range(10), batch_size=2, sampler=sampler)
        epochs = []
        for epoch in range(2):
            if set_epoch:
                sampler.set_epoch(epoch)
            epochs.append(torch.cat(list(loader)).tolist())
        return epochs

    first, second = zip(*ranks(4).run(work), strict=True)
    assert _is_partition(first, 10) and _is_partition(second, 10)
    assert first != second
    assert (list(map(set, first)) != list(map(set, second))) == set_epoch


def test_shares_are_a_partition_even_when_ranks_make_unequal_numbers_of_passes(ranks):
    choose = random.Random(5)
    cases = [(choose.randrange(40), choose.randrange(2**70), n % 2) for n in range(40)]
    cases += [(0, 0, True), (2, 0, True)]

    def work():
        shares = []
        for length, seed, shuffle in cases:
            sampler = ShardSampler(range(length), shuffle=shuffle, seed=seed)
            for _ in range(roundel.rank()):
                next(iter(sampler), None)
            shares.append(list(sampler))
            assert len(sampler) == len(shares[-1])
        return shares

    for (length, _, _), *shares in zip(cases, *ranks(3).run(work), strict=True):
        assert _is_partition(shares, length)


def test_an_epoch_can_be_replayed(alone):
    sampler, resumed = (ShardSampler(range(50), shuffle=True, seed=3) for _ in range(2))
    list(sampler)
    sampler.set_epoch(4)
    resumed.set_epoch(4)
    order = list(sampler)
    assert order == list(resumed)
    resumed = ShardSampler(range(50), shuffle=True, seed=4)
    resumed.set_epoch(3)
    assert order != list(resumed)


def test_a_process_set_shares_the_data_among_its_members(ranks):
    def work():
        ends = roundel.add_process_set([0, 2])
        sampler = ShardSampler(range(5), process_set=ends)
        if ends.included():
            share = list(sampler)
            return share, average_metrics(np.mean(share), count=len(share), process_set=ends)
        with pytest.raises(ValueError, match="ShardSampler: rank 1 is not in the process set"):
            list(sampler)

    assert ranks(3).run(work) == [([0, 1, 2], 2.0), None, ([3, 4], 2.0)]


@pytest.mark.parametrize("length", [3, 10])
def test_evaluation_equals_one_process(ranks, length):
    data = torch.arange(length, dtype=torch.float64) ** 2

    def work():
        own = data[list(ShardSampler(data))]
        means = {"mean": own.mean(), "odd": (own % 2).mean()}  # NaN where there is no sample.
        if roundel.rank() % 2:
            means = dict(reversed(means.items()))
        return average_metrics(means, count=len(own)), roundel.allgather(own)

    expected = {"mean": data.mean().item(), "odd": (data % 2).mean().item()}
    results = ranks("aabb").run(work)
    for metrics, gathered in results:
        assert metrics == results[0][0]
        assert metrics == pytest.approx(expected, rel=1e-14)
        assert torch.equal(gathered, data)


def test_metrics_come_in_many_forms(ranks):
    def work():
        r = roundel.rank()
        forms = [r, np.float32(r), np.array([r]), torch.tensor([1.0 * r], requires_grad=True)]
        assert [average_metrics(form) for form in forms] == [1.0] * 4
        assert average_metrics(torch.tensor(6e4).half(), count=torch.tensor(10**6)) == 6e4
        assert average_metrics({"a": r} if r else {}, count=r) == {"a": 5 / 3}
        assert math.isnan(average_metrics(math.nan if r == 1 else 0))

    ranks(3).run(work)


def test_ranks_in_join_are_left_out_of_a_metric(ranks):
    def work():
        r = roundel.rank()
        mean = average_metrics(r, count=r) if r else None
        roundel.join()
        return mean

    assert ranks(3).run(work) == [None, 5 / 3, 5 / 3]


def test_disagreement_about_metrics_is_an_error_on_every_rank(ranks):
    def work():
        with pytest.raises(MismatchError, match=r"ranks 0-1: \{'loss'\}\n +rank 2: +\{'top5'\}"):
            average_metrics({"top5" if roundel.rank() == 2 else "loss": 1})
        with pytest.raises(ValueError, match="count is zero on every rank"):
            average_metrics(1, count=0)
        return average_metrics(roundel.rank())

    assert ranks(3).run(work) == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ShardSampler(iter("ab")), TypeError, "needs a data set with a length"),
        (lambda: ShardSampler("ab", seed=0.5), TypeError, "seed must be an integer"),
        (lambda: ShardSampler("ab").set_epoch(-1), ValueError, "epoch must not be negative"),
        (lambda: average_metrics(1, count=-1), ValueError, "count must be zero or more"),
        (lambda: average_metrics(1, count=math.nan), ValueError, "count must be zero or more"),
        (lambda: average_metrics({"a": "3"}), TypeError, "'a' must be a number"),
        (lambda: average_metrics(torch.ones(3)), ValueError, r"has shape \(3,\)"),
    ],
)
def test_bad_arguments_are_named(alone, call, error, words):
    with pytest.raises(error, match=words):
        call()
