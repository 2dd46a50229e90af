"""Replicas may differ between hosts. Every other difference gets an error."""

import pytest
import torch
from torch import nn

import roundel
from tests.support.diloco import OPTIONS, network, sgd, train


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be a whole number"),
        ({"every": 2.5}, "every must be a whole number"),
        ({"delay": -1}, "delay must be a whole number"),
        ({"every": 3, "delay": 3}, "delay must be less than every"),
        ({"outer_lr": float("nan")}, "outer_lr must be a positive"),
        ({"outer_momentum": 1}, "outer_momentum must be from 0"),
        ({"compression": "int4"}, "compression must be"),
        ({"model": None}, "takes the model"),
    ],
)
def test_bad_options_leave_the_optimizer_plain(alone, options, message):
    inner = sgd(model := nn.Linear(2, 2))
    with pytest.raises((TypeError, ValueError), match=message):
        roundel.DiLoCo(inner, **{"model": model} | options)
    assert type(inner) is torch.optim.SGD


def test_mistakes_that_all_ranks_hear_of(ranks):
    def work():
        rank, model = roundel.rank(), network()
        with pytest.raises(roundel.MismatchError, match=r'(?s)values of "every".*rank 1: +5'):
            train(model, roundel.DiLoCo(sgd(model), model, every=4 + rank), [0])

        optimizer = roundel.DiLoCo(sgd(model := network()), model, **OPTIONS)
        model.load_state_dict(network(rank).state_dict())
        with pytest.raises(roundel.MismatchError, match=r'differ in the parameter "0\.bias"'):
            train(model, optimizer, [0])

        optimizer = roundel.DiLoCo(sgd(model := network()), model, every=30)
        train(model, optimizer, range(2 + rank))
        with pytest.raises(roundel.MismatchError, match=r"(?s)rank 1: +3.*equally often"):
            optimizer.average_replicas()
        train(model, optimizer, range(1 - rank))
        optimizer.average_replicas()

        optimizer = roundel.DiLoCo(sgd(model := network()), model, every=2, delay=0)
        train(model, optimizer, range(2))
        optimizer.state_dict()["diloco"]["parameters"][0]["anchor"][0, 0] += rank
        with pytest.raises(roundel.MismatchError, match=r"(?s)anchors.*on all ranks"):
            train(model, optimizer, range(2))

        model = roundel.nn.ColumnParallelLinear(4, 6)
        with pytest.raises(ValueError, match='"weight" is a shard'):
            roundel.DiLoCo(sgd(model), model)

    ranks(2).run(work)


def test_drift_inside_a_host_is_named(ranks):
    def work():
        optimizer = roundel.DiLoCo(sgd(model := network()), model, every=30, check_every=3)
        train(model, optimizer, range(4))
        model[2].bias.data += roundel.rank() == 2
        if roundel.rank() == 1:
            return
        with pytest.raises(roundel.MismatchError, match=r'(?s)parameter "2\.bias".*rank 2'):
            train(model, optimizer, range(4))

    ranks("aba").run(work)


@pytest.mark.long
def test_a_host_that_stops_early_gets_an_error_and_no_hang(ranks):
    def work():
        optimizer = roundel.DiLoCo(sgd(model := network()), model, **OPTIONS)
        train(model, optimizer, range(3 if roundel.rank() else 20))
        optimizer.average_replicas()

    for error in (outcome.error for outcome in ranks("ab").attempt(work)):
        assert isinstance(error, roundel.DeadlockError) and "equally often" in str(error)
