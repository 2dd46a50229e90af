"""The broadcasts, join(), and parameters and options that are not the same on every rank."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import roundel
from roundel._training.locality import Locality, set_locality
from tests.support.training import (
    Net,
    OneProcess,
    Rank,
    assert_same_bits,
    equals_one_process,
    loss_of,
    snapshot,
    train,
)


def _with_buffers(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.BatchNorm1d(4))
    model.register_buffer("graph", torch.eye(3).mul(seed + 1).to_sparse())
    for buffer in model[1].buffers():  # Not by a forward pass, whose bits depend on thread count.
        buffer.copy_(torch.randint(1, 1000, buffer.shape))
    return model


def _values(model):
    return {name: tensor.to_dense() for name, tensor in model.state_dict().items()}


def test_frozen_parameters_and_buffers_are_copied_in_every_form(ranks):
    def work():
        forms = [
            lambda model: model,
            lambda model: model.state_dict() | {"note": "not a tensor"},
            lambda model: iter(model.state_dict().items()),
            lambda model: [*model.parameters(), *model.buffers()],
        ]
        models = [_with_buffers(roundel.rank()) for _ in range(len(forms) + 1)]
        for form, model in zip(forms, models, strict=False):
            roundel.broadcast_parameters(form(model), 1)
        roundel.DistributedOptimizer(torch.optim.SGD(models[-1][1].parameters()), models[-1])
        for bad in torch.ones(2), [1.0], {"a": 1}, None:
            with pytest.raises(ValueError, match="takes a module"):
                roundel.broadcast_parameters(bad)
        ragged = {"graph": torch.eye(3).mul(roundel.rank()).to_sparse()}
        with pytest.raises(ValueError, match="pattern") if roundel.rank() else nullcontext():
            roundel.broadcast_parameters(ragged)
        return list(map(_values, models))

    expected = [_values(_with_buffers(seed)) for seed in (1, 1, 1, 1, 0)]
    assert_same_bits([expected, *ranks(3).run(work)])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_resuming_from_a_checkpoint_that_only_rank_0_loaded(ranks, kind):
    def loop(who):
        model = Net()
        optimizer = who.wrap(kind(model.parameters(), 0.1), model)
        train(who, model, optimizer, 3)
        optimizer.param_groups[0].update(lr=0.01, epoch=3)
        if isinstance(who, Rank):
            weights, state = model.state_dict(), optimizer.state_dict()
            model = Net(seed=5)
            optimizer = who.wrap(kind(model.parameters(), 0.1), model)
            if roundel.rank() == 0:
                model.load_state_dict(weights)
                optimizer.load_state_dict(state)
            roundel.broadcast_parameters(model)
            roundel.broadcast_optimizer_state(optimizer)
            assert type(optimizer.param_groups[0]["epoch"]) is int
        return train(who, model, optimizer, 3, first=3)

    equals_one_process(ranks(3), loop)


def test_the_state_of_lbfgs_and_an_empty_one_arrive_exactly(ranks):
    def work():
        model = Net()
        optimizer, fresh = (torch.optim.LBFGS(model.parameters(), max_iter=3) for _ in range(2))

        def closure():
            model.zero_grad()
            (loss := loss_of(model, 0, roundel.rank())).backward()
            return loss

        (optimizer if roundel.rank() else fresh).step(closure)
        for each in optimizer, fresh:
            roundel.broadcast_optimizer_state(each, 1)
        assert not any(fresh.state.values())
        state = optimizer.state_dict()["state"][0]
        return {key: value for key, value in state.items() if key != "al"}

    results = ranks(2).run(work)
    assert_same_bits(results)
    assert results[0]["n_iter"] > 1 and results[0]["old_dirs"]


def test_optimizers_that_differ_or_cannot_be_pickled(ranks):
    def work():
        optimizer = torch.optim.SGD(nn.Linear(2, 2 + roundel.rank()).parameters())
        with pytest.raises(roundel.MismatchError, match="shape of parameter 0 in group 0"):
            roundel.broadcast_optimizer_state(optimizer)
        optimizer = torch.optim.SGD([{"params": Net().parameters(), "x": (n for n in ())}])
        with pytest.raises(roundel.RoundelError, match="Rank 0 cannot pickle its optimizer state"):
            roundel.broadcast_optimizer_state(optimizer)

    ranks(2).run(work)


@pytest.mark.parametrize("layout", [3, "aba"])
def test_join_with_5_7_and_0_batches(ranks, layout):
    counts = 5, 7, 0

    def start():
        model = Net()
        model.register_buffer("seen", torch.tensor(0))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def step(who, model, optimizer, number):
        optimizer.param_groups[0]["lr"] *= 0.9
        model.seen += 1
        return train(who, model, optimizer, 1, first=number), model.seen

    def work():
        who, (model, optimizer) = Rank(), start()
        who.wrap(optimizer, model, check_every=2)
        for _ in range(2):
            for number in range(counts[roundel.rank()]):
                step(who, model, optimizer, number)
            assert roundel.join() == 1
        return step(who, model, optimizer, 9)

    who, (model, optimizer) = OneProcess(3), start()
    for number in [*range(7)] * 2:
        who.ranks = [rank for rank in range(3) if number < counts[rank]]
        step(who, model, optimizer, number)
    results = ranks(layout).run(work)
    assert_same_bits(results)
    torch.testing.assert_close(results[0], step(OneProcess(3), model, optimizer, 9))


def test_without_join_the_error_names_the_finished_rank(ranks):
    def work():
        who, model = Rank(), Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters()), model)
        train(who, model, optimizer, 1)
        if roundel.rank() == 1:
            return roundel.shutdown()
        with pytest.raises(roundel.RoundelError, match=r"(?s)optimizer 0.*rank 1"):
            train(who, model, optimizer, 1)

    ranks(2).run(work)


def test_rank_local_parameters_and_options(ranks):
    def work():
        who, model, rank = Rank(), Net(seed=roundel.rank()), roundel.rank()
        roundel.keep_local(model.head)
        own = copy.deepcopy(model.head.state_dict())
        optimizer = torch.optim.Adam([{"params": model.parameters(), "seed": rank}], 0.01)
        who.wrap(optimizer, model, local_options=["seed"], check_every=1)
        roundel.broadcast_parameters(model.state_dict())
        torch.testing.assert_close(model.head.state_dict(), own)

        twin = Net()
        twin.load_state_dict(model.state_dict())
        loss_of(twin, 0, rank).backward()
        train(who, model, optimizer, 1)
        assert torch.equal(model.head.weight.grad, twin.head.weight.grad)
        before = copy.deepcopy(train(who, model, optimizer, 2))
        roundel.broadcast_optimizer_state(optimizer)
        assert_same_bits([before, snapshot(model, optimizer)])
        assert optimizer.param_groups[0]["seed"] == rank
        return model.body.state_dict()

    assert_same_bits(ranks(3).run(work))


def test_shards_within_a_host_and_replicas_across_hosts(ranks):
    def work():
        rank = roundel.rank()
        sets = [roundel.add_process_set(members) for members in ([0, 1], [2, 3], [0, 2], [1, 3])]
        shard = nn.Parameter(torch.full([3 + rank % 2], float(rank)))
        common = nn.Parameter(torch.full([2], float(rank)))
        set_locality(shard, Locality(replicas=sets[2 + rank % 2], shards=sets[rank // 2]))
        optimizer = Rank().wrap(torch.optim.SGD([common, shard], 1.0), check_every=1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for factor in 1, math.inf if rank == 3 else 1, 1:
            optimizer.zero_grad()
            scaler.scale((shard.sum() * factor + common.sum()) * rank).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), common.tolist(), shard.tolist()

    expected = [(4.0, [-3.0] * 2, [0.0 - 2] * 3), (4.0, [-3.0] * 2, [1.0 - 4] * 4)]
    assert ranks("aabb").run(work) == expected * 2


def test_an_optimizer_on_a_process_set(ranks):
    def run(who, **options):
        model = Net(seed=who.ranks[0])
        return train(who, model, who.wrap(torch.optim.Adam(model.parameters()), model, **options))

    def work():
        result = run(Rank(), process_set=roundel.add_process_set([1, 2]))
        if roundel.rank() == 0:
            run(Rank(), process_set=roundel.add_process_set([0]))
        else:
            roundel.add_process_set([0])
        return result, run(Rank())

    pair = OneProcess(3)
    pair.ranks = [1, 2]
    expected = [(run(who), run(OneProcess(3))) for who in (OneProcess(1), pair, pair)]
    torch.testing.assert_close(ranks(3).run(work), expected)


def test_adasum_combines_the_changes_of_the_weights(ranks):
    def work():
        apart, alike = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        optimizer = Rank().wrap(
            torch.optim.SGD([apart, alike], 0.25), op=roundel.Adasum, check_every=1
        )
        for _ in range(2):
            optimizer.zero_grad()
            (apart[roundel.rank()] + alike.sum()).backward()
            optimizer.step()
        alike.data += roundel.rank()
        with pytest.raises(roundel.MismatchError, match="parameter 1"):
            optimizer.step()
        return apart.tolist(), (alike - roundel.rank()).tolist()

    assert ranks(2).run(work) == [([0.5, 0.5], [0.5, 0.5])] * 2


def test_compression_rounds_what_crosses_hosts(ranks):
    class Doubling:
        compress = staticmethod(lambda tensor: (tensor * 2, tensor.shape))
        decompress = staticmethod(lambda tensor, shape: tensor.view(shape) / 2)

    def grad(compression):
        weight = nn.Parameter(torch.zeros(3))
        optimizer = Rank().wrap(torch.optim.SGD([weight]), compression=compression)
        weight.backward(torch.full([3], 1 + 2**-12 + roundel.rank()))
        optimizer.step()
        return weight.grad[0].item()

    job = ranks("ab")
    assert job.run(partial(grad, roundel.Compression.fp16)) == [1.5] * 2
    assert job.run(partial(grad, Doubling)) == [1.5 + 2**-12] * 2
