"""A sharded layer holds its own shard and nothing else."""

import pytest
import torch
from torch import nn

import roundel
from roundel._training.locality import locality_of
from roundel.nn import ColumnParallelLinear, RowParallelLinear, ShardedClassifier
from tests.support.sharded import Net, assert_same_weights, train


def call(layer):
    if isinstance(layer, ShardedClassifier):
        return layer(torch.ones(2, 4), torch.tensor([2, 6]))
    return layer(torch.ones(2, layer.weight.shape[1]))


def test_a_tensor_that_is_not_the_shard_is_refused_however_it_came(ranks, tmp_path):
    def work():
        for kind in (ShardedClassifier, ColumnParallelLinear, RowParallelLinear):
            for name, whole in nn.Linear(
                4, 9 if kind is RowParallelLinear else 7
            ).named_parameters():
                refused = pytest.raises(ValueError, match=f"The {name} has the shape .* the shard")
                layer = kind(4, 7, bias=True)
                with refused:
                    setattr(layer, name, whole)
                call(layer)
                getattr(layer, name).data = whole.data
                with refused:
                    call(layer)
                with pytest.raises(roundel.checkpoint.CheckpointError, match="the shard"):
                    roundel.checkpoint.save(tmp_path, layer)

    ranks(2).run(work)


@pytest.mark.parametrize("tie", [lambda weight: weight, nn.Parameter], ids=["object", "memory"])
def test_from_linear_warns_that_it_cuts_a_tie(alone, caplog, tie):
    table, tied, free = nn.Embedding(7, 4), nn.Linear(4, 7), nn.Linear(4, 7)
    tied.weight = tie(table.weight)
    named = free.state_dict()
    assert torch.equal(ShardedClassifier.from_linear(free).weight, named["weight"])
    assert not caplog.messages
    ShardedClassifier.from_linear(tied)
    (message,) = caplog.messages
    assert "unties a shared weight: the weight" in message and "Embedding" in message


@pytest.mark.parametrize("hosts", ["a", "aaa", "aabb"])
def test_to_linear_is_the_reverse_of_from_linear(ranks, hosts):
    def work():
        for kind in (ShardedClassifier, ColumnParallelLinear, RowParallelLinear):
            for sizes in [(5, 7, True), (2, 2, False)]:
                torch.manual_seed(0)
                dense = nn.Linear(*sizes, dtype=torch.bfloat16)
                dense.weight.requires_grad_(False)
                layer = kind.from_linear(dense, process_set="host")
                whole = layer.to_linear()
                nn.init.zeros_(layer.weight)
                torch.testing.assert_close(whole.state_dict(), dense.state_dict(), rtol=0, atol=0)
                assert type(whole) is nn.Linear and not any(map(locality_of, whole.parameters()))
                assert [x.requires_grad for x in whole.parameters()] == [False, True][
                    : 1 + sizes[2]
                ]

    ranks(hosts).run(work)


def test_a_layer_that_was_made_in_inference_mode_trains(alone):
    model, dense = Net(False), Net(False)
    with torch.inference_mode():
        model.head = ShardedClassifier.from_linear(model.head)
        assert not ColumnParallelLinear(2, 3).weight.is_inference()
    for each in (model, dense):
        train(each, torch.optim.SGD(each.parameters(), 0.1), [0])
    assert_same_weights(model, dense)
