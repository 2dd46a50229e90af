"""Loops that are valid PyTorch, but not the textbook's."""

import contextlib
import copy
import math
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import horovod.torch as hvd
import roundel
from tests.support.logs import logged
from tests.support.training import (
    Net,
    Rank,
    assert_same_bits,
    batch,
    equals_one_process,
    loss_of,
    snapshot,
    train,
)


@pytest.mark.parametrize("hook_first", [True, False])
@pytest.mark.parametrize("one_each", [True, False])
def test_an_update_inside_a_gradient_hook(ranks, hook_first, one_each):
    def loop(who):
        model = Net()
        groups = [[p] for p in model.parameters()] if one_each else [list(model.parameters())]
        optimizers = [torch.optim.Adam(group, 0.01) for group in groups]

        def hook():
            for group, optimizer in zip(groups, optimizers, strict=True):
                for p in group:
                    update = lambda _, o=optimizer: o.step() or o.zero_grad()  # noqa: E731
                    hooks.enter_context(p.register_post_accumulate_grad_hook(update))

        def wrap():
            for optimizer in optimizers:
                who.wrap(optimizer)

        with contextlib.ExitStack() as hooks:  # They would keep the optimizers alive for good.
            for prepare in [hook, wrap] if hook_first else [wrap, hook]:
                prepare()
            for step in range(3):
                # One forward pass, since a step must not come between two uses of a weight.
                x = torch.cat([batch(step, rank) for rank in who.ranks])
                (model(x) - x[:, :3]).square().mean().backward()
        return [snapshot(model, optimizer) for optimizer in optimizers]

    equals_one_process(ranks(3), loop)


EDITS = {
    "in place": lambda p, change: p.grad.add_(change),
    "replaced": lambda p, change: setattr(p, "grad", p.grad + change),
    "through data": lambda p, change: p.grad.data.add_(change),
}


@pytest.mark.parametrize("edit", EDITS)
def test_gradients_that_are_edited_and_then_synchronized(ranks, edit):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        _other = who.wrap(torch.optim.SGD(model.body[0].parameters(), 0.1))
        for step in range(6):
            optimizer.zero_grad()
            who.mean(partial(loss_of, model, step)).backward()
            habit = step == 0 and edit == "through data"
            if (habit or step in (3, 5)) and (change := who.mean(lambda rank: rank == 1)):
                EDITS[edit](model.head.bias, change)  # On rank 1 alone.
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.synchronize()
            optimizer.step()
        return snapshot(model, optimizer)

    equals_one_process(ranks(3), loop)


def test_ranks_may_synchronize_two_optimizers_in_either_order(ranks):
    def loop(who):
        model = Net()
        parts = model.body, model.head
        optimizers = [who.wrap(torch.optim.SGD(part.parameters(), 0.1)) for part in parts]
        for step in range(3):
            model.zero_grad()
            who.mean(partial(loss_of, model, step)).backward()
            for optimizer in optimizers[:: -1 if who.mean(lambda rank: rank == 1) else 1]:
                optimizer.synchronize()
            for optimizer in optimizers:
                optimizer.step()
        return snapshot(model, optimizers[0])

    equals_one_process(ranks(3), loop)


def test_an_edit_of_a_summed_gradient_is_an_error_whose_advice_works(ranks):
    def work():
        weight = nn.Parameter(torch.zeros(3))
        optimizer = Rank().wrap(torch.optim.SGD([weight], 1), op="sum")
        weight.sum().backward()
        weight.grad *= 2
        optimizer.synchronize()
        assert weight.grad.tolist() == [4] * 3
        weight.grad += roundel.rank()
        with pytest.raises(roundel.MismatchError, match=r"no_sync\(\)"):
            optimizer.synchronize()
        optimizer.zero_grad()
        with optimizer.no_sync():
            weight.sum().backward()
        weight.grad += roundel.rank()
        optimizer.synchronize()
        return weight.grad.tolist()

    assert ranks(2).run(work) == [[3] * 3] * 2


def test_synchronize_waits_for_no_rank_that_another_optimizer_holds_up(ranks):
    def loop(who):
        model = Net()
        parts = [model.body.parameters(), model.head.parameters()]
        optimizers = [who.wrap(torch.optim.SGD(part, 0.1)) for part in parts]
        who.mean(lambda rank: (model if rank else model.body)(batch(0, rank)).sum()).backward()
        for optimizer in optimizers:
            optimizer.synchronize()
        return snapshot(model, optimizers[0])

    equals_one_process(ranks(2), loop)


@pytest.mark.parametrize("use", ["hessian", "third", "penalty", "lookahead"])
def test_derivatives_of_the_reduced_gradient(ranks, use):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        who.mean(lambda rank: loss_of(model, 0, rank, spare=rank == 1)).backward(create_graph=True)
        parameters = list(model.parameters())
        grads = [p.grad for p in parameters]
        if use in ("hessian", "third"):
            vectors = [p.detach().cos() for p in parameters]
            found = torch.autograd.grad(grads, parameters, vectors, create_graph=use == "third")
            if use == "third":
                found = torch.autograd.grad(found[0].square().sum(), parameters[:4])
            return [x.detach() for x in found]
        optimizer.zero_grad()
        if use == "penalty":
            sum(grad.square().sum() for grad in grads).backward()
        else:  # Each rank's own loss, at the weights that a step would give.
            named = zip(model.named_parameters(), grads, strict=True)
            ahead = {name: p - 0.1 * grad for (name, p), grad in named}
            call = partial(torch.func.functional_call, model, ahead)
            who.mean(lambda rank: call(batch(1, rank)).square().mean()).backward()
        optimizer.step()
        return snapshot(model, optimizer)

    with warnings.catch_warnings(action="ignore"):  # Of the cycle that create_graph makes.
        equals_one_process(ranks(3), loop)


@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings_with_a_max_norm(ranks, sparse, tmp_path):
    def loop(who):
        torch.manual_seed(0)
        table = nn.Embedding(23, 5, max_norm=1.0, sparse=sparse).double()
        model = nn.Sequential(table, Net())
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.5), model)
        for step in range(10):
            optimizer.zero_grad()
            rows = torch.tensor([[step, (step * 3 + rank * 7) % 23] for rank in who.ranks])
            model(rows).square().mean().backward()
            optimizer.step()
        table(torch.tensor([22 - rank for rank in who.ranks]))
        if isinstance(who, Rank):
            roundel.checkpoint.save(tmp_path / "saved", model, optimizer)
        return snapshot(model, optimizer)["weights"]

    equals_one_process(ranks(3), loop, tolerance=1e-6)


def test_a_forward_pass_that_changes_weights_otherwise_is_named(ranks):
    def work():
        table = nn.Embedding(5, 3, max_norm=0.1)
        optimizer = Rank().wrap(torch.optim.SGD(table.parameters(), 0.1))
        table(torch.tensor(roundel.rank())).sum().backward()
        with pytest.raises(roundel.MismatchError, match=r"forward pass.*max_norm"):
            optimizer.step()

    ranks(2).run(work)


@pytest.mark.parametrize("horovod", [False, True])
@pytest.mark.parametrize("how", ["copy", "subtract", "data", "closure"])
def test_weights_that_are_nudged_and_put_back_raise_no_alarm(ranks, horovod, how):
    class Nudging(torch.optim.SGD):
        def step(self, closure=None):
            if closure:
                closure()
            super().step()

    def work():
        model, rank = Net().float(), roundel.rank()
        optimizer = Nudging(model.parameters(), 0.1)
        if horovod:
            hvd.DistributedOptimizer(optimizer, model.named_parameters())
        else:
            Rank().wrap(optimizer, model)
        weight = model.body[2].weight.data if how == "data" else model.body[2].weight
        generator = torch.Generator().manual_seed(rank)

        def nudged_backward(step):
            before, nudge = weight.detach().clone(), torch.randn(7, 7, generator=generator) / 20
            weight.detach().add_(nudge)
            loss_of(model, step, rank).backward()
            weight.detach().copy_(before) if how == "copy" else weight.detach().sub_(nudge)

        with logged() as messages:
            for step in range(20):
                optimizer.zero_grad()
                if how == "closure":
                    optimizer.step(partial(nudged_backward, step))
                else:
                    nudged_backward(step)
                    optimizer.step()
            roundel.shutdown()
        assert not messages
        return snapshot(model, optimizer)["weights"]

    first, second = ranks(2).run(work)
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


@pytest.mark.parametrize("others", ["train", "wait", "leave"])
def test_backward_during_evaluation_on_one_rank_is_told_of_no_sync(ranks, others):
    def evaluate(model):
        model(batch(0, 0).requires_grad_()).sum().backward()

    def work():
        model, who, first = Net(), Rank(), roundel.rank() == 0
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        train(who, model, optimizer, 1)
        if first:
            with optimizer.no_sync():
                evaluate(model)
        result = train(who, model, optimizer, 1)["weights"]
        if others == "leave" and not first:
            return roundel.shutdown() or result
        with pytest.raises(roundel.RoundelError, match=r"no_sync\(\)"):
            if first:
                evaluate(model)
            roundel.barrier() if others == "wait" else train(who, model, optimizer, 2)
        return result

    assert_same_bits(ranks(2).run(work))


def test_a_copy_that_steps_alone_gets_one_warning(ranks):
    def work():
        model, who = Net(), Rank()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        with logged() as quiet:
            twin, again = copy.deepcopy((model, optimizer))
            train(who, twin, who.wrap(again, twin), 1)
            train(who, model, copy.copy(optimizer), 1)  # The original reduces its gradients.
        with logged() as messages:
            for _ in range(2):
                train(who, *pickle.loads(pickle.dumps((model, optimizer))), 2)
        return quiet, messages

    for quiet, (message,) in ranks(2).run(work):
        assert not quiet and "copy" in message and "DistributedOptimizer()" in message


@pytest.mark.parametrize("clearing", ["optimizer", "model"])
def test_a_nan_in_a_pass_that_raised_is_not_reported(ranks, clearing):
    class Strict:
        @staticmethod
        def compress(tensor):
            assert tensor.numel()
            return tensor, None

        decompress = staticmethod(lambda tensor, _: tensor)

    def work():
        model, who = Net(), Rank(bucket_bytes=1)
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, compression=Strict)
        (hidden := model.body(batch(0, 0))).register_hook(lambda _: 1 / 0)
        with logged() as messages:
            with pytest.raises(ZeroDivisionError):
                head = model.spare if roundel.rank() else model.head  # Ranks send other buckets.
                (head(hidden).sum() * math.nan).backward()
            (optimizer if clearing == "optimizer" else model).zero_grad()
            loss_of(model, 0, roundel.rank()).backward()
            optimizer.step()
        return messages

    assert ranks(2).run(work) == [[], []]


def test_nothing_that_lasts_is_made_in_inference_mode(ranks):
    def work():
        model, who = Net().bfloat16(), Rank()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.inference_mode():
            who.wrap(optimizer, model, master_weights=True)
        if roundel.rank():
            loss_of(model, 0, 1).backward()
        with torch.inference_mode():
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            roundel.broadcast_parameters(model)
            roundel.broadcast_optimizer_state(optimizer)
        loss_of(model, 1, roundel.rank()).backward()
        optimizer.step()
        return snapshot(model, optimizer)

    assert_same_bits(ranks(2).run(work))
