"""Where Horovod's wrapper differs from Roundel's, and what old scripts rely on."""

import warnings

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from horovod.torch.optimizer import _DistributedOptimizer
from tests.support.logs import logged
from tests.support.training import (
    Net,
    OneProcess,
    Rank,
    batch,
    loss_of,
    snapshot,
    submitted,
    train,
)


def start(seed=0, **options):
    model = Net(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def test_the_class_and_its_state_before_init():
    model = Net()
    original = torch.optim.Adam(model.parameters(), 0.5)
    loss_of(model, 0, 0).backward()
    original.step()
    wrapped = hvd.DistributedOptimizer(original, backward_passes_per_step=3)
    assert str(type(wrapped)) == "<class 'horovod.torch.optimizer.Adam'>"
    assert isinstance(wrapped, torch.optim.Adam) and isinstance(wrapped, _DistributedOptimizer)
    assert wrapped.defaults["lr"] == 0.5 and wrapped.state[model.head.bias]["step"] == 1
    assert wrapped.param_groups is original.param_groups
    assert len(set(wrapped._parameter_names.values())) == 8
    assert (wrapped.op, wrapped.backward_passes_per_step) == (hvd.Average, 3)
    with pytest.raises(ValueError, match="at least 1"):
        wrapped.set_backward_passes_per_step(0)
    with pytest.raises(hvd.HorovodInternalError, match="init"):
        wrapped.step()
    with pytest.raises(AssertionError, match="Adasum"), start(op=hvd.Adasum)[1].skip_synchronize():
        pass


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda m: {"named_parameters": [("a", p) for p in m.parameters()]}, "unique"),
        (lambda m: {"named_parameters": m.parameters()}, "tuples"),
        (lambda m: {"named_parameters": m.head.named_parameters()}, "parameter 0 of group 0"),
        (lambda m: {"backward_passes_per_step": 0}, "at least 1"),
        (lambda m: {"gradient_predivide_factor": 2.0, "op": hvd.Sum}, "Average"),
        (lambda m: {"gradient_predivide_factor": 0}, "positive"),
        (lambda m: {"groups": -1}, "groups"),
        (lambda m: {"groups": list(m.parameters())}, "list of lists"),
    ],
)
def test_bad_arguments(options, words):
    model = Net()
    with pytest.raises(ValueError, match=words):
        hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), **options(model))


def test_groups_and_predivision_change_only_how_gradients_travel(ranks):
    def work():
        results = []
        for choose in (
            lambda m: {"groups": 2},
            lambda m: {"num_groups": 4},
            lambda m: {"groups": [[m.head.bias, m.body[0].bias], [m.head.weight]]},
            lambda m: {"gradient_predivide_factor": 8.0},
        ):
            model = Net()
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                optimizer = torch.optim.AdamW(model.parameters(), 0.01)
                optimizer = hvd.DistributedOptimizer(optimizer, **choose(model))
            with submitted() as names:
                results.append((train(Rank(), model, optimizer, 2), len(set(names)) - 1))
        return results

    model = Net()
    expected = train(OneProcess(3), model, torch.optim.AdamW(model.parameters(), 0.01), 2)
    # The unused layer fills one of the four groups, which then does not travel.
    counted = [(expected, buckets) for buckets in (2, 3, 3, 1)]
    torch.testing.assert_close(ranks(3).run(work), [counted] * 3)


def test_step_after_synchronize_warns_once_and_does_not_reduce_again(ranks):
    def work():
        model, optimizer = start(op=hvd.Sum)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        seen = []
        for skip in False, True, False:
            loss_of(model, 0, hvd.rank()).backward()
            optimizer.zero_grad(set_to_none=True)
            loss_of(model, 0, hvd.rank()).backward()
            optimizer.synchronize()
            with submitted() as names, warnings.catch_warnings(record=True, action="always") as w:
                if skip:
                    with optimizer.skip_synchronize():
                        optimizer.step()
                else:
                    optimizer.step()
            assert not names
            seen.append([str(each.message)[:60] for each in w])
        return seen

    warning = ["optimizer.step() called without optimizer.skip_synchronize()"]
    assert ranks(2).run(work) == [[warning, [], warning]] * 2


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_gradients_stay_sparse(ranks, sparse_as_dense):
    def run(who, wrap):
        torch.manual_seed(0)
        table = nn.Embedding(9, 5, sparse=True).double()
        optimizer = wrap(torch.optim.SparseAdam(table.parameters(), 0.1), table)
        for step in range(3):
            optimizer.zero_grad()
            who.mean(lambda r, s=step: (table(torch.tensor(r + s)) * batch(s, r)).sum()).backward()
            optimizer.step()
        assert table.weight.grad.is_sparse
        return snapshot(table, optimizer)

    def wrap(optimizer, table):
        hvd.broadcast_optimizer_state(optimizer, 0, table)
        assert table.weight.grad.is_sparse
        return hvd.DistributedOptimizer(optimizer, sparse_as_dense=sparse_as_dense)

    expected = run(OneProcess(3), lambda optimizer, _: optimizer)
    torch.testing.assert_close(ranks(3).run(lambda: run(Rank(), wrap)), [expected] * 3)


def test_under_join_the_divisor_is_the_full_size(ranks):
    def work():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
        if hvd.rank():
            for _ in range(2):
                (weight * 3).sum().backward()
            optimizer.step()
        hvd.join()
        return weight.item()

    assert ranks(3).run(work) == [-4.0] * 3


@pytest.mark.parametrize("layout", [2, "ab"])
def test_replicas_that_differ_are_logged_once(ranks, layout):
    def work():
        who, found = Rank(), []
        for fault in "weights", "lr", "step":
            model, optimizer = start(seed=hvd.rank() * (fault == "weights"))
            optimizer.param_groups[0]["lr"] += hvd.rank() * (fault == "lr")
            with logged() as messages:
                loss_of(model, 0, hvd.rank()).backward()
                if fault != "step" or hvd.rank():
                    optimizer.step()
                train(who, model, optimizer, 3)
            found.append(messages)
        return found

    for (weights,), (lr,), (step,) in ranks(layout).run(work):
        assert 'parameter "body.0.weight" and 7 more' in weights
        assert '"lr" of parameter group 0.\n  rank 0: 0.01\n  rank 1: 1.01' in lr
        assert "skipped" in step and "rank 0: 0\n  rank 1: 1" in step


def test_broadcasting_empty_state_takes_no_step(ranks):
    def work():
        model = Net(seed=hvd.rank())
        model.spare.requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1 + hvd.rank(), weight_decay=0.5)
        hvd.broadcast_parameters(model.named_parameters(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        assert not optimizer.state and repr(optimizer.param_groups[0]["lr"]) == "2"
        assert model.spare.bias.grad is None and not model.head.bias.grad.any()
        return model.state_dict()

    torch.testing.assert_close(ranks(2).run(work), [Net(seed=1).state_dict()] * 2)


def test_a_lazy_module_and_wrapping_twice(ranks):
    def work():
        model = nn.LazyLinear(1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Sum)
        torch.manual_seed(0)
        for _ in range(2):
            model(torch.tensor([1.0 + hvd.rank()])).backward()
            optimizer.step()
        return model.weight.grad.item()

    assert ranks(2).run(work) == [6, 6]


def test_an_optimizer_wrapped_before_init_reduces_in_its_first_backward(ranks):
    def work():
        model, optimizer = start()
        hvd.init()
        loss_of(model, 0, hvd.rank()).backward()
        return snapshot(model, optimizer)

    model = Net()
    OneProcess(2).mean(lambda rank: loss_of(model, 0, rank)).backward()
    expected = snapshot(model, torch.optim.AdamW(model.parameters()))
    torch.testing.assert_close(ranks(2, init=False).run(work), [expected] * 2)
