"""Replicas that differ, non-finite gradients and lost ranks, on one host and across hosts."""

import math
import os
import re
import signal

import pytest
import torch
from torch import nn

import roundel
from roundel._training.checks import replicas
from roundel._training.optimizer import wrap
from roundel._training.options import Options
from tests.support.logs import logged
from tests.support.ranks import Job, Pool
from tests.support.training import (
    Net,
    OneProcess,
    Rank,
    assert_same_bits,
    loss_of,
    snapshot,
    train,
)

everywhere = pytest.mark.parametrize("layout", [3, "aab"])


def start(**options):
    model, who = Net(), Rank()
    return who, model, who.wrap(torch.optim.Adam(model.parameters(), 0.01), model, **options)


def failure(call, *args, kind=roundel.MismatchError):
    with pytest.raises(kind) as caught:
        call(*args)
    return str(caught.value)


def recover(who, model, optimizer):
    roundel.broadcast_parameters(model)
    roundel.broadcast_optimizer_state(optimizer)
    return train(who, model, optimizer, 2)


@everywhere
def test_one_bit_of_a_starting_weight_is_found_before_the_first_update(ranks, layout):
    def work():
        who, model, optimizer = start()
        if roundel.rank() == 2:
            model.head.bias.data.view(torch.int64)[1] ^= 1
        loss_of(model, 0, roundel.rank()).backward()
        message = failure(optimizer.step)
        assert not optimizer.state
        return message, recover(who, model, optimizer)

    messages, results = zip(*ranks(layout).run(work), strict=True)
    assert_same_bits(results)
    assert len(set(messages)) == 1
    assert re.search(r'(?s)step 0: .* parameter "head.bias"\.\n  ranks 0-1:.*rank 2:', messages[0])


@everywhere
def test_a_plateau_scheduler_fed_local_losses(ranks, layout):
    def work():
        who, model, optimizer = start(check_every=5)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

        def loop():
            for step in range(6):
                train(who, model, optimizer, 1)
                scheduler.step(1.0 if roundel.rank() == 1 else -step)

        return failure(loop)

    for message in ranks(layout).run(work):
        assert 'step 5: Replicas differ in the option "lr" of parameter group 0' in message
        assert "ranks 0, 2: 0.01\n  rank 1:     0.0025" in message


@everywhere
@pytest.mark.parametrize("skipped", [0, 2])
def test_a_step_skipped_on_one_rank_is_never_averaged(ranks, layout, skipped):
    def work():
        who, model, optimizer = start()
        train(who, model, optimizer, skipped)
        loss_of(model, 0, roundel.rank()).backward()
        if roundel.rank() != 1:
            optimizer.step()
        message = failure(train, who, model, optimizer, 1)
        own = Net()
        own.load_state_dict(model.state_dict())
        loss_of(own, 0, roundel.rank()).backward()
        assert torch.equal(model.head.weight.grad, own.head.weight.grad)
        return message, recover(who, model, optimizer)

    messages, results = zip(*ranks(layout).run(work), strict=True)
    assert_same_bits(results)
    for message in messages:
        assert (
            f"step across ranks.\n  ranks 0, 2: {skipped + 1}\n  rank 1:     {skipped}" in message
        )


@pytest.mark.parametrize("others_synchronize", [False, True])
def test_a_rank_skips_a_batch_by_stepping_without_backward(ranks, others_synchronize):
    def work():
        _, model, optimizer = start()
        if weight := roundel.loss_weight(4 * (roundel.rank() != 1)):
            (loss_of(model, 0, roundel.rank()) * weight).backward()
            if others_synchronize:
                optimizer.synchronize()
        optimizer.step()
        return snapshot(model, optimizer)

    who, model = OneProcess(3), Net()
    who.ranks = [0, 2]
    expected = train(who, model, torch.optim.Adam(model.parameters(), 0.01), 1)
    torch.testing.assert_close(ranks(3).run(work), [expected] * 3)


def test_models_that_differ_are_named_and_the_job_goes_on(ranks):
    def work():
        rank = roundel.rank()
        model = nn.Linear(3, 10 + rank)
        messages = [failure(Rank().wrap, torch.optim.SGD(model.parameters()), model)]

        model, who = Net(), Rank(bucket_bytes=1)
        model.body.requires_grad_(False)
        optimizer = who.wrap(torch.optim.SGD(model.parameters()), model)
        model.body[0].requires_grad_(rank == 1)
        messages.append(failure(train, who, model, optimizer))
        model.requires_grad_()
        train(who, model, optimizer, 1)

        model = nn.Conv2d(2, 2, 2)
        model.to(memory_format=torch.channels_last if rank else torch.contiguous_format)
        optimizer = who.wrap(torch.optim.SGD(model.parameters()), model)
        return [*messages, failure(model(torch.ones(1, 2, 2, 2)).sum().backward)]

    for shape, frozen, layout in ranks(2).run(work):
        assert '"weight"' in shape and "rank 1: (11, 3)" in shape
        assert '"body.0.bias"' in frozen and "rank 0: frozen or absent" in frozen
        assert "rank 1: float32 (2, 2, 2, 2) on cpu, stored in the axis order" in layout


def test_backward_that_raises_on_one_rank_is_an_error_on_all(ranks):
    def work():
        who, model, optimizer = start(bucket_bytes=1)
        if roundel.rank() == 0:
            return failure(train, who, model, optimizer)
        model.body[0].weight.register_hook(lambda _: 1 / 0)
        failure(train, who, model, optimizer, kind=ZeroDivisionError)
        return failure(optimizer.zero_grad)

    for message in ranks(2).run(work):
        assert "rank 0: ended\n  rank 1: raised an exception" in message


def test_optimizers_that_share_parameters_must_share_their_op(ranks):
    def work():
        who, model, optimizer = start()
        later = who.wrap(torch.optim.SGD(model.head.parameters()), op="sum")
        train(who, model, later, 1)
        return failure(optimizer.step, kind=ValueError)

    assert all("another op" in message for message in ranks(2).run(work))


@everywhere
def test_a_non_finite_gradient_is_logged_once_with_its_origin(ranks, layout):
    def work():
        who, model, optimizer = start()

        def spoil(grad):
            return grad.index_put((torch.tensor(3), torch.tensor(4)), grad.new_tensor(math.nan))

        with logged() as messages:
            train(who, model, optimizer, 2)
            if roundel.rank() == 2:
                model.body[2].weight.register_hook(spoil)
            train(who, model, optimizer, 3)
        return messages

    (message,), *others = ranks(layout).run(work)
    assert '"body.2.weight" is not finite on rank 2, in step 2.' in message
    assert others == [[], []]


def test_large_finite_gradients_are_not_mistaken_for_it(ranks):
    def work():
        weight = nn.Parameter(torch.zeros(9, dtype=torch.float16))
        optimizer = Rank().wrap(torch.optim.SGD([weight], 1e-3))
        with logged() as messages:
            weight.backward(torch.full_like(weight, 60000))
            optimizer.step()
        return messages, weight.grad.tolist()

    assert ranks(2).run(work) == [([], [60000] * 9)] * 2


def test_checksums_see_exchanges_and_signs_but_not_layout():
    torch.manual_seed(0)
    for shape in (2, 3, 1, 1), (64, 32, 3, 3), (1024, 512, 1, 1):
        for dtype in torch.float32, torch.bfloat16:
            x = torch.randn(shape).to(dtype)
            shifted = torch.cat([x.new_ones(1), x.view(-1)])[1:].view(shape)
            same = [x, x.contiguous(memory_format=torch.channels_last), shifted]
            assert len(set(replicas.checksums(same))) == 1
            assert len(set(replicas.checksums([x, -x, x.flip(0), x.roll(1, 1), x * 2]))) == 5


def test_the_check_on_plain_tensors(ranks):
    def work():
        rank = roundel.rank()
        same = [("a", torch.ones(3)), ("empty", torch.ones(0)), ("flag", torch.tensor(True))]
        options = {"x": 1.0 if rank else 1, "f": lambda: 0}
        assert replicas.find_difference(same, options, name="check") is None
        return replicas.find_difference([("b", torch.tensor(rank))], {}, name="check")

    assert all('parameter "b"' in message for message in ranks(2).run(work))


_worker = {}


def _carry_on(steps, dying=None):
    """Keeps its optimizer from one job to the next, as an elastic worker does."""
    from tests.training.test_faults import _worker

    if not _worker:
        model = _worker["model"] = Net()
        _worker["optimizer"] = torch.optim.Adam(model.parameters(), 0.01)
        # With no broadcast, since the other ranks wrapped theirs in an earlier job.
        options = Options(bucket_bytes=1, overlap=True)
        wrap(_worker["optimizer"], list(model.named_parameters()), options)
    who, model, optimizer = Rank(), _worker["model"], _worker["optimizer"]
    roundel.broadcast_optimizer_state(optimizer, roundel.size() - 1)
    roundel.broadcast_parameters(model, roundel.size() - 1)
    if roundel.rank() == dying:
        model.body[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    try:
        for step in range(steps):
            model.zero_grad()
            loss_of(model, step, who.ranks[0]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    except roundel.PeerLostError:
        optimizer.zero_grad()
    finally:
        roundel.shutdown()
    return snapshot(model, optimizer)


def test_the_same_optimizer_carries_on_as_the_job_grows_loses_a_rank_and_changes():
    pool = Pool()
    try:
        first, second, third, fourth = pool.job(4, init=False).workers
        Job([first]).run(_carry_on, 2)
        Job([second, third, first]).run(_carry_on, 2)
        Job([second, third, first]).attempt(_carry_on, 2, 0)
        results = Job([fourth, first, third]).run(_carry_on, 2)
    finally:
        pool.close()

    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for size, step in (1, 0), (1, 1), (3, 0), (3, 1), (3, 0), (3, 1):
        model.zero_grad()
        OneProcess(size).mean(lambda rank, step=step: loss_of(model, step, rank)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    torch.testing.assert_close(results, [snapshot(model, optimizer)] * 3)
