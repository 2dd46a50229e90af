"""Optimizers with Compression.int8 and .int4."""

import copy
import io
import os
import signal

import pytest
import torch

import horovod.torch as hvd
import roundel
from tests.elastic.training import worker
from tests.support.forked import run_elastic
from tests.support.manual import blocks
from tests.support.quantized import (
    assert_follows,
    check_a_resumed_run_is_the_unbroken_one,
    own_loss,
    quantized_net,
    train_steps,
    train_through_overflows,
    weights_of,
)
from tests.support.training import Net, OneProcess, assert_same_bits, loss_of, train


def test_training_follows_exact_training(ranks):
    def work():
        exact, *rounded = (
            train_steps(*quantized_net(n), range(20)) for n in ("none", "int8", "int4")
        )
        assert_follows(rounded[0], exact, 0.002)
        assert_follows(rounded[1], exact)
        model = Net().float()
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), lr=0.05),
            model.named_parameters(),
            compression=hvd.Compression.int4,
            gradient_predivide_factor=8.0,
            groups=2,
        )
        rounded.append(train_steps(model, optimizer, range(20)))
        assert_follows(rounded[2], exact)
        return rounded

    assert_same_bits(ranks("aabc").run(work))


@pytest.mark.parametrize("op", ["average", "sum"])
@pytest.mark.parametrize("passes", [1, 3])
def test_gradients_below_the_smallest_level_get_through(ranks, op, passes):
    def work():
        weight, slope = torch.nn.Parameter(torch.zeros(64)), torch.full((64,), 0.01)
        slope[0] = 1
        optimizer = roundel.DistributedOptimizer(
            torch.optim.SGD([weight], lr=1), op=op, compression=roundel.Compression.int4
        )
        for _ in range(60 // passes):
            optimizer.zero_grad()
            for _ in range(passes):
                (weight @ slope).backward()
            optimizer.step()
        factor = 3 if op == "sum" else 1
        torch.testing.assert_close(-weight / factor, 60 * slope, rtol=0, atol=passes / 7)

    ranks("aab").run(work)


def test_gradients_that_no_step_uses_leave_no_trace(ranks):
    def work():
        expected = train_steps(*quantized_net(), range(8))
        model, optimizer = quantized_net()
        clearings = [optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(False)]
        for step in range(8):
            model.zero_grad()
            (own_loss(model, 99) * [1e30, torch.nan][step % 2]).backward()
            clearings[step % 3]()
            own_loss(model, step).backward()
            optimizer.step()
        assert torch.equal(weights_of(model), expected)

    ranks("aab").run(work)


@pytest.mark.parametrize("fused", [False, True])
def test_gradscaler_skips_on_every_rank_and_training_goes_on(ranks, fused):
    assert_same_bits(ranks("aab").run(train_through_overflows, fused))


def test_ranks_may_run_out_of_data(ranks):
    def work():
        def run(name):
            model, optimizer = quantized_net(name)
            train_steps(model, optimizer, range([3, 9, 6, 3][roundel.rank()]))
            roundel.join()
            return train_steps(model, optimizer, range(9, 12))

        assert_follows(weights := run("int8"), run("none"), 0.005)
        return weights

    assert_same_bits(ranks("aabc").run(work))


def test_each_rank_keeps_its_own_residual(ranks):
    def work():
        expected = train_steps(*quantized_net(), range(6))
        model, optimizer = quantized_net()
        train_steps(model, optimizer, range(2))
        roundel.broadcast_optimizer_state(optimizer, 0)
        state = roundel.elastic.TorchState(model, optimizer)
        train_steps(model, optimizer, range(50, 53))
        state.restore()
        state.sync()
        train_steps(model, optimizer, range(2, 4))
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))

        def resume(state):
            model, optimizer = quantized_net()
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(state)
            return train_steps(model, optimizer, range(4, 6))

        assert torch.equal(resume(saved[1]), expected)
        assert_follows(resume(roundel.broadcast_object(saved[1])), expected, 0.1)
        newer = copy.deepcopy(saved[1])
        next(iter(newer["per_rank"]["residuals"].values()))["version"] = 2
        with pytest.raises(ValueError, match="has version 2"):
            resume(newer)

    ranks("aab").run(work)


def test_a_checkpoint_resumes_bit_for_bit_and_loads_on_other_ranks(ranks, tmp_path):
    def resume(name):
        model, optimizer = quantized_net(name, kind=torch.optim.Adam)
        roundel.checkpoint.load(tmp_path, model, optimizer)
        return train_steps(model, optimizer, range(3, 6))

    assert_same_bits(ranks("aab").run(check_a_resumed_run_is_the_unbroken_one, tmp_path))
    for layout in ("abb", "ab"):
        job = ranks(layout)
        assert_same_bits(results := job.run(resume, "int8"))
        assert_follows(results[0], job.run(resume, "none")[0], 0.1)


@pytest.mark.long
def test_an_elastic_job_loses_a_rank_and_gets_another():
    def work():
        roundel.init()
        model, optimizer = quantized_net()

        @roundel.elastic.run
        def loop(state):
            while state.last_steps < 10:
                optimizer.zero_grad()
                loss_of(model, state.steps, 0).backward()  # The same on any number of ranks.
                if state.steps == 4 and worker() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                state.steps += 1
                state.last_steps += state.steps > 5 and roundel.size() == 3
                state.commit()
            return state.steps

        steps = loop(roundel.elastic.TorchState(model, optimizer, steps=0, last_steps=0))
        return steps, weights_of(model).tolist()

    results, _ = run_elastic(work, 3, hosts={"a": 2, "b": 1}, min_ranks=2)
    (steps, weights), model = results[0], Net().float()
    assert list(results) == [results[0]] * 3
    train(OneProcess(1), model, torch.optim.SGD(model.parameters(), lr=0.05), steps)
    assert_follows(torch.tensor(weights), weights_of(model))


@pytest.mark.parametrize(
    "options",
    [{"shard": "state"}, {"shard": "gradients"}, {"shard": "gradients", "shard_within": "host"}],
    ids=["state", "gradients", "within-hosts"],
)
def test_a_sharded_optimizer_skips_overflows_and_resumes(ranks, tmp_path, options):
    job = ranks("aabb")
    assert_same_bits(job.run(lambda: train_through_overflows(False, **options)))
    assert_same_bits(job.run(lambda: check_a_resumed_run_is_the_unbroken_one(tmp_path, **options)))


def test_half_parameters_and_parameters_that_change(ranks):
    def work():
        def run(name):
            model = Net().bfloat16()
            model.body[0].requires_grad_(False)
            optimizer = roundel.DistributedOptimizer(
                torch.optim.SGD(model.body.parameters(), lr=0.05),
                model,
                compression=getattr(roundel.Compression, name),
                master_weights=True,
            )
            train_steps(model, optimizer, range(3))
            model.body[0].requires_grad_(True)
            optimizer.add_param_group({"params": model.head.parameters()})
            return train_steps(model, optimizer, range(3, 20)).float()

        assert_follows(weights := run("int4"), run("none"), 0.05)
        return weights

    assert_same_bits(ranks("aab").run(work))


def test_the_manuals_example(ranks):
    def work(program):
        exec(program, names := {})
        return names["model"].weight.detach()

    assert_same_bits(weights := ranks("aab").run(work, *blocks("compression.md", "python")))
    torch.testing.assert_close(weights[0], torch.ones(1, 20), rtol=0, atol=0.01)


def test_adasum_is_refused(alone):
    with pytest.raises(ValueError, match="int8 needs op=Average or op=Sum"):
        quantized_net("int8", op=roundel.Adasum)
