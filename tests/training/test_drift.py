"""Replicas that drift apart are found soon, and at every point where the result is kept."""

import random
import sys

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
    train,
)


def start(steps, **options):
    """The model has a large parameter, in which a sample misses a single element."""
    model, who = Net(), Rank()
    model.large = nn.Parameter(torch.zeros(50, 61).double())
    optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, **options)
    train(who, model, optimizer, steps)
    return who, model, optimizer


def flip_one_bit(model):
    if roundel.rank() == 1:
        model.large.data.view(torch.int64)[7, 11] ^= 1


def test_drift_in_most_of_a_parameter_is_found_within_ten_steps(ranks):
    def work():
        for seed in range(12):
            dice = random.Random(seed)
            shape = dice.choice([(1,), (5,), (122, 64), (61, 61), (64, 256), (9, 16, 3, 3)])
            weight = nn.Parameter(torch.ones(shape, dtype=dice.choice([torch.float32, torch.half])))
            if len(shape) == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
            optimizer = Rank().wrap(torch.optim.SGD([weight], 0.01))
            axis, begins = dice.randrange(len(shape)), seed + 2
            most = shape[axis] // 2 + 1
            with pytest.raises(roundel.MismatchError, match="Replicas differ in the parameter"):
                for step in range(begins + 10):
                    optimizer.zero_grad()
                    weight.sum().backward()
                    optimizer.step()
                    if step == begins and roundel.rank() == 2:
                        weight.data.narrow(axis, dice.choice([0, shape[axis] - most]), most).mul_(2)

    ranks(3).run(work)


@pytest.mark.parametrize("when", ["step 100", "step 5", "after join", "behind", "before a save"])
def test_one_bit_is_found_by_each_full_check(ranks, when, tmp_path):
    def work():
        who, model, optimizer = start(4, bucket_bytes=10**6)
        flip_one_bit(model)
        train(who, model, optimizer, 96 if when == "step 100" else 1)
        words = "after join" if when == "behind" else when
        with pytest.raises(roundel.MismatchError, match=f'{words}.*parameter "large"'):
            if when == "before a save":
                roundel.checkpoint.save(tmp_path / "saved", model)
            elif when == "step 5":
                model.extra = nn.Parameter(torch.ones(1))
                optimizer.add_param_group({"params": [model.extra]})
            elif when != "step 100":
                train(who, model, optimizer, int(when == "behind" and roundel.rank() < 2))
                roundel.join()
            train(who, model, optimizer, 1)

    ranks(3).run(work)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("discarded", [False, True])
def test_the_end_of_the_job_is_checked_though_the_optimizer_is_gone(ranks, discarded):
    def work():
        who, model, optimizer = start(3)
        flip_one_bit(model)
        train(who, model, optimizer, 1)
        if discarded:
            del model, optimizer
        roundel.barrier()
        with logged() as messages:
            try:
                roundel.shutdown()
            except roundel.MismatchError as error:
                return str(error)
        assert not messages

    messages = list(filter(None, ranks(2).run(work)))  # A rank that leaves early does not see it.
    assert messages
    assert all('at the end: Replicas differ in the parameter "large"' in m for m in messages)


def test_a_script_that_ends_with_drift_fails(launch, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, roundel\n"
        "def main():\n"
        "    roundel.init()\n"
        "    weight = torch.nn.Parameter(torch.ones(3))\n"
        "    optimizer = roundel.DistributedOptimizer(torch.optim.SGD([weight], 0.1))\n"
        "    for step in range(4):\n"
        "        weight.sum().backward()\n"
        "        weight.grad += roundel.rank() * (step == 3)\n"
        "        optimizer.step()\n"
        "main()\n"
    )
    job = launch("roundel", "run", "-np", "2", sys.executable, "train.py")
    assert job.wait() != 0 and "at the end: Replicas differ" in job.stderr


@pytest.mark.parametrize("change", ["load", "cast", "data"])
def test_what_one_rank_does_to_its_model_after_training_is_no_error(ranks, change):
    def work():
        _, model, _optimizer = start(3)
        if roundel.rank() == 0 and change == "load":
            model.load_state_dict(Net(seed=1).state_dict(), strict=False)
        elif roundel.rank() == 0 and change == "cast":
            model.half()
        elif roundel.rank() == 0:  # As libraries merge a low-rank adapter into the model.
            model.head.weight.data.add_(1)
        with logged() as messages:
            roundel.shutdown()
        return messages

    # A write through `.data` cannot be told from drift for sure, and so gets a warning.
    assert any(ranks(2).run(work)) == (change == "data")


@pytest.mark.parametrize("then", ["save", "join", "shutdown"])
def test_the_rounding_errors_of_a_late_nudge_are_no_fault(ranks, then, tmp_path):
    def work():
        who, model, optimizer = start(3)
        nudge = torch.full_like(model.head.weight, 0.3 + roundel.rank())
        model.head.weight.data.add_(nudge).sub_(nudge)
        model.register_buffer("cache", torch.ones(1 + roundel.rank()), persistent=False)
        train(who, model, optimizer, 1)
        with logged() as messages:
            if then == "save":
                roundel.checkpoint.save(tmp_path / "saved", model, optimizer)
            elif then == "join":
                roundel.join()
                train(who, model, optimizer, roundel.rank())
                roundel.join()
            roundel.shutdown()
        return messages, model.head.weight.detach()

    (quiet, first), (also_quiet, second) = ranks(2).run(work)
    assert not quiet and not also_quiet and torch.equal(first, second) == (then != "shutdown")


def test_one_rounding_error_in_each_of_several_weights_is_no_fault(ranks, tmp_path):
    def work():
        _, model, optimizer = start(3)
        for weight in list(model.parameters())[: 2 * roundel.rank()]:
            first = weight.data.view(-1)[:1]
            first.copy_(first.nextafter(first + 1))
        roundel.checkpoint.save(tmp_path / "saved", model, optimizer)
        return [weight.detach() for weight in model.parameters()]

    torch.testing.assert_close(*ranks(2).run(work), rtol=0, atol=0)


def test_horovod_logs_drift_once_and_goes_on(ranks):
    def work():
        model = Net()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        with logged() as messages:
            train(Rank(), model, optimizer, 3)
            model.head.weight.data += hvd.rank()
            train(Rank(), model, optimizer, 20)
            hvd.shutdown()
        return messages

    for (message,) in ranks(2).run(work):
        assert "step 9: Replicas differ" in message


class WithBuffers(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5).double()
        self.register_buffer("centres", torch.zeros(5).double())
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("constant", torch.tensor([0.1, 0.7]))

    def forward(self, x):
        self.centres = self.centres.lerp(x.mean(0), 0.1)
        self.count += int((x > 0).sum())
        return super().forward(self.norm(x))


def test_buffers_that_drift_get_one_warning_but_statistics_and_caches_do_not(ranks):
    def work():
        who, found = Rank(), []
        plain = nn.Sequential(nn.BatchNorm1d(5).double(), Net())
        for model in plain, WithBuffers():
            optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, check_every=2)
            model.register_buffer("cache", torch.ones(1 + roundel.rank()), persistent=False)
            with logged() as messages:
                train(who, model, optimizer, 5)
            found.append(messages)
        return found

    (none, (message,)), second = ranks(2).run(work)
    assert not none and second == [[], []]
    assert '"centres" and 1 more' in message and 'buffers="broadcast"' in message


@pytest.mark.parametrize("mode", ["broadcast", "average"])
def test_buffers_are_kept_equal_also_while_ranks_are_in_join(ranks, mode):
    counts = 1, 3, 3

    def work():
        model, who = WithBuffers(), Rank()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, buffers=mode)
        with logged() as messages:
            train(who, model, optimizer, counts[roundel.rank()])
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        roundel.join()
        assert not messages
        return before

    expected = WithBuffers()
    for step in range(3):
        active = [rank for rank in range(3) if step < counts[rank]]
        count = expected.count + (batch(step, active[0]) > 0).sum()
        expected(torch.cat([batch(step, r) for r in (active if mode == "average" else active[:1])]))
        expected.count = count
    _, *results = ranks(3).run(work)
    assert_same_bits(results)
    assert torch.equal(results[0]["constant"], expected.constant)
    for name in "centres", "count", "norm.running_mean":
        torch.testing.assert_close(results[0][name], expected.get_buffer(name))


def test_a_backward_pass_with_one_bucket_makes_at_most_70_calls(ranks):
    def work():
        model, calls = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)

        def count(frame, event, _):
            if event == "call" and frame.f_globals["__name__"].startswith("roundel."):
                calls[-1] += 1

        for _ in range(8):
            optimizer.zero_grad()
            loss = model(torch.ones(4)).sum()
            calls.append(0)
            sys.setprofile(count)
            loss.backward()
            sys.setprofile(None)
            optimizer.step()
        return min(calls)

    assert all(0 < calls <= 70 for calls in ranks(2).run(work))
