"""Ordinary training loops are right with no extra call."""

import copy
import io
import math
import pickle
import time
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundel
from tests.support.logs import logged
from tests.support.training import (
    Net,
    Rank,
    assert_same_bits,
    batch,
    check_gradients_that_change_their_layout,
    equals_one_process,
    loss_of,
    snapshot,
    submitted,
    train,
)


def test_clipping_sees_averaged_gradients_after_one_reduction(ranks):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        who.mean(partial(loss_of, model, 0)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        return norm, snapshot(model, optimizer)

    def count():
        with submitted() as names:
            loop(Rank(bucket_bytes=10**6))
        return names

    job = ranks(3)
    equals_one_process(job, loop)
    for names in job.run(count):
        assert names == ["parameters", "optimizer 1, bucket 0", "optimizer 1"]


@pytest.mark.parametrize(("layout", "overlap"), [("ab", None), (2, True)])
def test_buckets_are_reduced_while_backward_runs(ranks, layout, overlap):
    def work():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        roundel.DistributedOptimizer(optimizer, model, bucket_bytes=1, overlap=overlap)
        grads = []
        model.head.bias.register_hook(lambda g: torch.full_like(g, roundel.rank()))
        flights = lambda: optimizer._tracker.queues[0].sent  # noqa: E731

        def wait_for_the_head(_):
            flight = next(f for bucket, f in flights().items() if bucket.labels == ("head.bias",))
            while not flight.handle.done():
                time.sleep(0.001)
            grads.append(flight.grads[0].tolist())

        model.body[0].weight.register_hook(wait_for_the_head)
        loss_of(model, 0, 0).backward()
        return grads

    assert ranks(layout).run(work) == [[[0.5] * 3]] * 2


def test_gradients_may_change_their_layout(ranks):
    ranks(3).run(check_gradients_that_change_their_layout, "cpu")


def test_the_users_own_hooks_see_this_ranks_gradient(ranks):
    def work():
        model, twin, seen = Net(), Net(), {}
        optimizer = Rank(bucket_bytes=1).wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        for name, p in model.named_parameters():
            p.register_post_accumulate_grad_hook(lambda p, n=name: seen.update({n: p.grad.clone()}))
        for each in model, twin:
            loss_of(each, 0, roundel.rank()).backward()
        own = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
        torch.testing.assert_close(seen, own)
        return snapshot(model, optimizer)

    assert_same_bits(ranks(2).run(work))


@pytest.mark.parametrize(("passes", "fused"), [(1, False), (2, False), (2, True)])
def test_grad_scaler_skips_everywhere_and_silently(ranks, passes, fused):
    def loop(who):
        model, scaler = Net().float(), torch.amp.GradScaler("cpu", init_scale=64.0)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        optimizer = who.wrap(optimizer, model, backward_passes_per_step=passes)

        def loss(step, rank):
            return loss_of(model, step, rank) * (math.inf if (step, rank) == (2, 1) else 1)

        with logged() as messages:
            for step in range(4 * passes):
                scaler.scale(who.mean(partial(loss, step))).backward()
                if (step + 1) % passes == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    model.zero_grad()
        assert not messages
        return scaler.get_scale(), snapshot(model, optimizer)

    scale, result = equals_one_process(ranks(3), loop, tolerance=1e-4)
    assert scale == 32 and result["state"][0]["step"] == 3


@pytest.mark.parametrize(
    "kind",
    [partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe"), torch.optim.Adam],
)
def test_closures(ranks, kind):
    def loop(who):
        model = Net()
        optimizer = who.wrap(kind(model.parameters()), model)

        def closure():
            optimizer.zero_grad()
            (loss := who.mean(partial(loss_of, model, 0))).backward()
            return loss

        losses = [optimizer.step(closure).detach(), optimizer.step(closure=closure).detach()]
        return losses, snapshot(model, optimizer)["weights"]

    equals_one_process(ranks(3), loop, tolerance=1e-8)


@pytest.mark.parametrize("before", [True, False])
def test_a_scheduler_made_before_or_after_wrapping(ranks, before):
    def loop(who):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
        scheduler = schedule() if before else None
        wrapped = who.wrap(optimizer, model, backward_passes_per_step=2)  # So step() must reduce.
        scheduler, calls = scheduler or schedule(), []
        wrapped.register_step_pre_hook(lambda *_: calls.append(1))
        with warnings.catch_warnings(action="error"):
            for step in range(3):
                wrapped.load_state_dict(optimizer.state_dict())
                result = train(who, model, wrapped, 1, first=step)
                scheduler.step()
        return result, wrapped.param_groups[0]["lr"], len(calls)

    assert equals_one_process(ranks(2), loop)[1:] == (0.1 / 8, 3)


def test_a_dtype_round_trip_and_a_method_other_than_forward(ranks):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        train(who, model, optimizer, 1)
        train(who, model.float(), optimizer, 1)
        model.double().zero_grad()
        who.mean(lambda rank: model.body(batch(0, rank)).sum()).backward()
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop, tolerance=1e-5)


def test_reduction_in_backward_resumes_after_parameters_are_swapped(ranks):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
        train(who, model, optimizer, 1)
        who.mean(partial(loss_of, model, 1)).backward()
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop)


def test_tied_weights_are_reduced_once_and_stay_tied(ranks):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
        model[1].weight = model[0].weight
        return model

    def loop(who):
        saved = build(0).state_dict()
        for step in range(2):
            model = build(1)
            model.load_state_dict(saved)
            optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, op="sum")
            who.total(lambda r, m=model, s=step: m(torch.tensor([r, s])).sin().sum()).backward()
            optimizer.step()
            torch.save(model, file := io.BytesIO())
            restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            assert restored[0].weight is restored[1].weight
            saved = restored.state_dict()
        return saved

    equals_one_process(ranks(3), loop)


@pytest.mark.parametrize("op", ["average", "sum"])
def test_a_gan(ranks, op):
    def loop(who):
        torch.manual_seed(0)
        maker, judge = nn.Linear(5, 5).double(), Net()
        making = who.wrap(torch.optim.Adam(maker.parameters(), 0.01), maker, op=op)
        judging = who.wrap(torch.optim.Adam(judge.parameters(), 0.01), judge, op=op)
        joined = who.total if op == "sum" else who.mean
        for step in range(4):
            noise = partial(batch, step + 50)
            judge.zero_grad()
            joined(lambda r, s=step: F.softplus(-judge(batch(s, r))).mean()).backward()
            joined(lambda r, z=noise: F.softplus(judge(maker(z(r)).detach())).mean()).backward()
            judging.step()
            making.zero_grad()
            joined(lambda r, z=noise: F.softplus(-judge(maker(z(r)))).mean()).backward()
            making.step()
        return snapshot(maker, making), snapshot(judge, judging)

    equals_one_process(ranks(3), loop)


@pytest.mark.parametrize("op", ["average", "sum"])
@pytest.mark.parametrize("order", [1, -1])
def test_whole_and_partial_optimizers_take_turns(ranks, order, op):
    def loop(who):
        model = Net()
        groups = [{"params": model.body.parameters()}, {"params": model.head.parameters()}]
        plain = [torch.optim.Adam(groups, 0.01), torch.optim.SGD(model.head.parameters(), 0.1)]
        optimizers = [who.wrap(optimizer, op=op) for optimizer in plain[::order]]
        for step in range(6):
            optimizers[step % 2].zero_grad()
            (who.total if op == "sum" else who.mean)(partial(loss_of, model, step)).backward()
            for optimizer in optimizers if step == 4 else [optimizers[step % 2]]:
                optimizer.step()
        return [snapshot(model, optimizer) for optimizer in optimizers]

    equals_one_process(ranks(2), loop)


@pytest.mark.parametrize("order", [1, -1])
def test_a_rank_whose_backward_misses_one_optimizer(ranks, order):
    def loop(who):
        model = Net()
        parts = [model.head.parameters(), model.body.parameters()]
        optimizers = [who.wrap(torch.optim.SGD(part, 0.1)) for part in parts]
        for step in range(3):
            model.zero_grad()
            who.mean(lambda r, s=step: (model if r else model.body)(batch(s, r)).sum()).backward()
            for optimizer in optimizers[::order]:
                optimizer.step()
        return snapshot(model, optimizers[0])

    equals_one_process(ranks(3), loop)


@pytest.mark.parametrize("op", ["average", "sum"])
def test_gradients_set_by_hand(ranks, op):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, op=op)
        joined = who.total if op == "sum" else who.mean
        weight = model.head.weight
        weight.grad = joined(lambda rank: batch(0, rank, rows=7)[:, :3].T)  # Not its layout.
        optimizer.step()
        weight.grad.copy_(joined(lambda rank: batch(1, rank, rows=7)[:, :3].T))
        optimizer.step()
        weight.grad, model.head.bias.grad = None, joined(lambda rank: batch(2, rank)[0, :3])
        optimizer.step()
        return snapshot(model, optimizer)

    equals_one_process(ranks(3), loop)


@pytest.mark.parametrize("counts", [[[3], [29]], [[0, 0], [5, 1], [2, 9]]])
def test_weighted_losses_equal_the_joined_batch(ranks, counts):
    def rows(rank, part):
        return batch(part, rank, rows=counts[rank][part])

    def work():
        model, rank = Net(), roundel.rank()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        roundel.DistributedOptimizer(optimizer, model, backward_passes_per_step=len(counts[0]))
        weights = roundel.loss_weight(counts[rank])
        assert roundel.loss_weight(sum(counts[rank])) == pytest.approx(sum(weights))
        assert roundel.loss_weight(torch.tensor(counts[rank])).tolist() == pytest.approx(weights)
        assert roundel.loss_weight(0) == 0
        with pytest.raises(ValueError, match="negative"):
            roundel.loss_weight(-1 if rank else 5)
        for part, weight in enumerate(weights):
            (model(rows(rank, part)).square().mean() * weight).backward()
        return snapshot(model, optimizer)["grads"]

    model = Net()
    joined = [rows(rank, part) for rank in range(len(counts)) for part in range(len(counts[0]))]
    model(torch.cat(joined)).square().mean().backward()
    expected = snapshot(model, torch.optim.SGD(model.parameters()))["grads"]
    for grads in ranks(len(counts)).run(work):
        torch.testing.assert_close(grads, expected)


@pytest.mark.parametrize("clearing", ["optimizer", "model"])
def test_training_goes_on_after_backward_raises_on_all_ranks(ranks, clearing):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)

        def loss(rank):
            hidden = model.body[0](batch(9, rank))
            hidden.register_hook(lambda _: 1 / 0)
            return model.head(model.body[2](hidden) if rank else hidden).sum()

        with pytest.raises(ZeroDivisionError) as kept:
            who.mean(loss).backward()
        (optimizer if clearing == "optimizer" else model).zero_grad()
        who.mean(partial(loss_of, model, 0)).backward()
        assert kept.value
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop, bucket_bytes=1)


def test_forward_passes_and_discarded_optimizers_do_not_communicate(ranks):
    def work():
        model, who = Net(), Rank()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        train(who, model, optimizer, 1)
        with submitted() as names:
            torch.autograd.grad(loss_of(model, 0, 0), model.head.weight)
            for duplicate in copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)):
                assert type(duplicate) is torch.optim.SGD
                duplicate.step()
            del optimizer
            loss_of(model, 0, 0).backward()
        return names

    assert ranks(2).run(work) == [[], []]


def test_a_job_of_one_has_no_hooks(alone):
    model, who = Net(), Rank()
    optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    with submitted() as names:
        train(who, model, optimizer, 1)
    assert not names and not model.head.weight._post_accumulate_grad_hooks


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"op": "max"}, ValueError, "Average, Sum or Adasum"),
        ({"backward_passes_per_step": 0}, ValueError, "at least 1"),
        ({"bucket_bytes": 2.5}, ValueError, "whole number"),
        ({"check_every": -1}, ValueError, "check_every"),
        ({"buffers": "sum"}, ValueError, '"broadcast" or "average"'),
        ({"buffers": "average"}, ValueError, "pass the model"),
        ({"compression": "fp16"}, TypeError, "Compression.none"),
        ({"process_set": [0]}, TypeError, "ProcessSet"),
        ({"model": Net().named_parameters()}, TypeError, "the model itself"),
        ({"model": nn.LazyLinear(3)}, ValueError, "one batch first"),
    ],
)
def test_bad_arguments_leave_the_optimizer_as_it_was(alone, options, error, words):
    optimizer = torch.optim.SGD(Net().parameters())
    with pytest.raises(error, match=words):
        roundel.DistributedOptimizer(optimizer, **options)
    assert type(optimizer) is torch.optim.SGD
