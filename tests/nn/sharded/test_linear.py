"""The pairs, the parallel layers, and what all sharded layers share."""

import copy
import io

import pytest
import torch
from torch import nn

import roundel
from roundel.nn import ColumnParallelLinear, RowParallelLinear, ShardedClassifier
from tests.support.sharded import assert_close, assert_same_weights, own


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("size", [1, 3])
def test_copy_and_reduce_to_the_second_derivative(ranks, size):
    def work():
        torch.manual_seed(0)
        x, factors = randn(4, 3), randn(size, 4, 3).detach()
        part = (roundel.nn.copy_to_shards(x) * factors[roundel.rank()]).sin()
        derivatives = []
        for y in (roundel.nn.reduce_from_shards(part), (x * factors).sin().sum(0)):
            (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            derivatives.append((y, first, *torch.autograd.grad(first.square().sum(), x)))
        for actual, expected in zip(*derivatives, strict=True):
            assert_close(actual, expected)

    ranks(size).run(work)


@pytest.mark.parametrize("size", [1, 3])
def test_split_and_gather_on_any_axis(ranks, size):
    def work():
        torch.manual_seed(0)
        x, weights = randn(2, 7, 4), randn(2, 7, 4).detach()
        for dim in (0, 1, -1):
            part = roundel.nn.split_to_shards(x, dim)
            assert torch.equal(part, x.tensor_split(size, dim)[roundel.rank()])
            y = roundel.nn.gather_from_shards(part.exp(), dim)
            assert_close(y, x.exp())
            assert_close(torch.autograd.grad(y, x, weights)[0], x.exp() * weights)

        part = randn(2, roundel.rank())
        y = roundel.nn.gather_from_shards(part)
        y.backward(roundel.nn.gather_from_shards(part.detach() + 1))
        assert y.shape == (2, sum(range(size))) and torch.equal(part.grad, part + 1)

    ranks(size).run(work)


def mlp(**options):
    torch.manual_seed(0)
    sizes = [(3, 5), (5, 7), (7, 4), (4, 2), (2, 3)]
    dense = nn.Sequential(*(x for n in sizes for x in (nn.Linear(*n), nn.Tanh()))).double()
    model = copy.deepcopy(dense)
    model[2] = ColumnParallelLinear.from_linear(dense[2], **options)
    model[4] = RowParallelLinear.from_linear(dense[4], **options)
    model[6] = ColumnParallelLinear.from_linear(dense[6], gather_output=True, **options)
    model[8] = RowParallelLinear.from_linear(dense[8], split_input=True, **options)
    return model, dense


@pytest.mark.parametrize("size", [1, 2, 3])
def test_outputs_and_gradients_equal_the_dense_ones(ranks, size):
    def work():
        model, dense = mlp()
        x = randn(2, 6, 3)
        assert_close(model(x), dense(x))
        actual, expected = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (model, dense))
        assert_close(actual, expected)
        for m in (model, dense):
            m(x).square().sum().backward()
        for layer, whole in zip(model[2::2], dense[2::2], strict=True):
            assert_close(layer.weight.grad, own(layer, whole.weight.grad))
            assert_close(layer.bias.grad, own(layer, whole.bias.grad))

    ranks(size).run(work)


@pytest.mark.parametrize("how", ["a batch for each host", "a data-parallel backbone"])
def test_training_equals_one_process(ranks, how):
    def work():
        by_host = "host" in how
        model, dense = mlp(process_set="host") if by_host else mlp()
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5), model)
        plain = torch.optim.SGD(dense.parameters(), 0.5)
        for _ in range(3):
            x = randn(8, 3)
            if by_host:
                y = model(x.chunk(2)[roundel.cross_rank()])
            else:
                y = model[2:](roundel.allgather(model[:2](x.chunk(4)[roundel.rank()])))
            for output, stepper in [(y, optimizer), (dense(x), plain)]:
                stepper.zero_grad()
                output.square().mean().backward()
                stepper.step()
        assert_same_weights(model, dense)

    ranks("aabb" if "host" in how else 4).run(work)


def test_different_batches_or_losses_are_errors(ranks):
    def work():
        model, _ = mlp()
        x = randn(6, 3)
        with pytest.raises(roundel.MismatchError, match=r"input of Column.*on rank 1.*allgather"):
            model(x.chunk(2)[roundel.rank()])
        model, _ = mlp()
        with pytest.raises(roundel.MismatchError, match=r"gradient of Row.*the same loss"):
            model(x)[roundel.rank()].sum().backward()
        with pytest.raises(ValueError, match=r"takes \d features on rank .* split_input"):
            model[4](randn(2, 7))

    ranks(2).run(work)


def test_a_seed_gives_the_same_weights_on_any_number_of_ranks(ranks):
    def work():
        found = []
        for kind in (ColumnParallelLinear, RowParallelLinear, ShardedClassifier):
            torch.manual_seed(5)
            layer = kind(1031, 523, bias=True)
            by_rows = kind is not RowParallelLinear
            weight = roundel.nn.gather_from_shards(layer.weight.detach(), 0 if by_rows else 1)
            bias = roundel.allgather(layer.bias.detach()) if by_rows else layer.bias.detach()
            found.append(torch.cat([weight.flatten(), bias, torch.rand(1)]))
        assert all(torch.equal(found[0], other) for other in found)
        assert weight.abs().max() <= 1031**-0.5 and len(weight[:, ::512].unique()) > 1560
        assert weight.std().item() == pytest.approx((3 * 1031) ** -0.5, rel=0.01)
        return found[0].numpy().tobytes()

    assert len({*ranks(1).run(work), *ranks(3).run(work)}) == 1


def test_from_linear_takes_rank_0s_weights(ranks):
    def work():
        dense = []
        for seed in (0, roundel.rank()):
            torch.manual_seed(seed)
            dense.append(nn.Linear(5, 7))
        dense[1].bias.requires_grad_(False)
        for kind in (ColumnParallelLinear, RowParallelLinear):
            layer = kind.from_linear(dense[1])
            assert torch.equal(layer.weight, own(layer, dense[0].weight))
            assert torch.equal(layer.bias, own(layer, dense[0].bias))
            assert layer.weight.requires_grad and not layer.bias.requires_grad

    ranks(3).run(work)


def test_load_state_dict_takes_the_whole_or_ones_own_shard_only(ranks):
    def work():
        torch.manual_seed(0)
        dense, layer = nn.Linear(3, 8), ColumnParallelLinear(3, 8)
        layer.load_state_dict(dense.state_dict())
        assert torch.equal(layer.weight, own(layer, dense.weight))
        torch.save(layer.state_dict(), file := io.BytesIO())
        saved = [torch.load(io.BytesIO(data)) for data in roundel.allgather_object(file.getvalue())]
        layer.load_state_dict(saved[roundel.rank()])
        with pytest.raises(RuntimeError, match=r"is the shard \d:\d of .*roundel.checkpoint"):
            layer.load_state_dict(saved[1 - roundel.rank()])
        assert torch.equal(layer.weight, own(layer, dense.weight))

    ranks(2).run(work)


def test_sets_must_tile_the_job(ranks):
    def work():
        with pytest.raises(ValueError, match=r"ranks 0-1: \[0, 1\]\n  rank 2: +\[2\]"):
            ShardedClassifier(3, 8, process_set="host")
        with pytest.raises(ValueError, match="a set that it is in"):
            ShardedClassifier(3, 8, process_set=roundel.add_process_set([0, 2]))
        with pytest.raises(TypeError, match='a ProcessSet or "host"'):
            ShardedClassifier(3, 8, process_set=[0, 1])

    ranks("aab").run(work)


def test_a_layer_refuses_to_run_on_another_rank(ranks):
    def work():
        layer = roundel.broadcast_object(ColumnParallelLinear(3, 8))
        if roundel.rank():
            with pytest.raises(
                roundel.RoundelError, match="for rank 0 of 2, and this is rank 1 of 2"
            ):
                layer(torch.ones(3))

    ranks(2).run(work)
