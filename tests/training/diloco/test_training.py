"""DiLoCo's replicas do what one process finds that they should."""

import copy
import random
import time

import pytest
import torch
from torch import nn

import roundel
from tests.support import diloco
from tests.support.diloco import OPTIONS, Simulation, assert_close, network, sgd, train, weights
from tests.support.logs import logged
from tests.support.training import assert_same_bits

REPLICAS = {1: [[0]], 2: [[0], [1]], "aba": [[0, 2], [1]], "aabbc": [[0, 1], [2, 3], [4]]}


@pytest.mark.parametrize("layout", [1, 2, "aba", pytest.param("aabbc", marks=pytest.mark.long)])
def test_replicas_equal_a_simulation(ranks, layout):
    diloco.check_against_one_process(ranks(layout), REPLICAS[layout], **OPTIONS)


def test_any_schedule_equals_a_simulation(ranks):
    job, draw = ranks(2), random.Random(0)
    for every in (1, 2, 3, 7):
        options = {"outer_lr": draw.uniform(0.3, 1), "outer_momentum": draw.choice([0, 0.4, 0.9])}
        delay = draw.randrange(every)
        diloco.check_against_one_process(job, REPLICAS[2], every=every, delay=delay, **options)


def test_plain_averaging_in_every_step_is_ordinary_training(ranks):
    def work():
        ours, exact = network(), network()
        train(exact, roundel.DistributedOptimizer(sgd(exact), exact), range(5))
        train(ours, roundel.DiLoCo(sgd(ours), ours, 1, outer_lr=1, outer_momentum=0), range(5))
        assert_close([weights(ours)], [weights(exact)])

    ranks("aba").run(work)


@pytest.mark.parametrize("compression", ["fp16", "int8", "int4"])
def test_compressed_changes_stay_near_the_exact_ones_whatever_the_timing(ranks, compression):
    def work():
        results, kind = [], getattr(roundel.Compression, compression)
        for late in range(2):
            model = network(dtype=torch.float32)
            optimizer = roundel.DiLoCo(sgd(model), model, compression=kind, **OPTIONS)
            for step in range(12):
                time.sleep(0.004 * (roundel.rank() == late))
                train(model, optimizer, [step])
            optimizer.average_replicas()
            results.append(weights(model))
        return results

    results = [result for pair in ranks("aba").run(work) for result in pair]
    assert_same_bits(results)
    (simulation := Simulation(REPLICAS["aba"], **OPTIONS)).train(range(12))
    expected = simulation.average()[0]
    error = (results[0] - expected).norm() / (expected - weights(network())).norm()
    assert 1e-5 < error < {"fp16": 1e-3, "int8": 1e-2, "int4": 0.15}[compression]


def test_a_host_trains_on_while_another_has_not_sent_its_fragment(ranks):
    def work():
        model = network()
        optimizer = roundel.DiLoCo(sgd(model), model, every=9, delay=4)
        train(model, optimizer, range(1 if roundel.rank() else 6))
        roundel.barrier()  # Rank 0 has sent two fragments by now, and needs the first in step 7.
        train(model, optimizer, range(9 if roundel.rank() else 4))
        optimizer.average_replicas()
        return weights(model)

    assert_same_bits(ranks("ab").run(work))


@pytest.mark.parametrize(("fused", "unscale"), [(False, False), (False, True), (True, False)])
def test_an_overflow_skips_the_step_of_one_replica_only(ranks, fused, unscale):
    diloco.check_overflow_on_one_replica(ranks("aba"), REPLICAS["aba"], fused, unscale)


@pytest.mark.parametrize("buffers", [None, "average"])
def test_average_replicas_covers_buffers_and_leaves_what_is_local(ranks, buffers):
    def work():
        model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
        model.register_buffer("count", torch.tensor(0))
        roundel.keep_local(model[1].bias)
        model[1].bias.data.fill_(roundel.rank())
        optimizer = roundel.DiLoCo(sgd(model), model, buffers=buffers, **OPTIONS)
        train(model, optimizer, range(4))
        means = roundel.allgather(model[0].running_mean[None])
        assert torch.equal(means[0], means[1]) == bool(buffers)
        model.count += 5 + roundel.rank()
        with torch.inference_mode():
            optimizer.average_replicas()
        state = {key: value.clone() for key, value in model.state_dict().items()}
        optimizer.average_replicas()
        assert_same_bits([state, dict(model.state_dict())])
        torch.testing.assert_close(model[0].running_mean, means.mean(0))
        assert model.count == 5 and abs(state.pop("1.bias") - roundel.rank()).max() < 0.5
        train(model, optimizer, range(4, 9))
        return state

    assert_same_bits(ranks("aba").run(work))


def test_master_weights_follow_float32_even_where_a_replica_has_no_gradient(ranks):
    def work():
        results = []
        for dtype in (torch.float32, torch.bfloat16):
            model = nn.ParameterList(torch.ones(size, dtype=dtype) for size in (3, 5))
            inner = torch.optim.SGD(model.parameters(), 2**-12)  # Too little for bfloat16.
            optimizer = roundel.DiLoCo(inner, model, master_weights=True, **OPTIONS)
            for _ in range(41):
                optimizer.zero_grad()
                model[roundel.rank()].sum().backward()
                optimizer.step()
            optimizer.average_replicas()
            results.append(weights(model).bfloat16())
        assert results[0].max() < 1
        return results

    assert_same_bits([result for pair in ranks(2).run(work) for result in pair])


def test_parameters_of_any_form_take_the_same_outer_steps(ranks):
    def work():
        forms = [
            torch.zeros(()),
            torch.zeros(0, 3),
            torch.zeros(1, 701, 53),
            torch.zeros(37, 31, 5, 7).to(memory_format=torch.channels_last),
            torch.zeros(3, dtype=torch.complex64),
            torch.zeros(2, dtype=torch.float64),
        ]
        model = nn.ParameterList(forms)
        inner = torch.optim.SGD(model.parameters(), 1)
        optimizer = roundel.DiLoCo(inner, model, 2, delay=0, outer_lr=0.5, outer_momentum=0)
        for step in range(4):
            optimizer.zero_grad()
            if step == 0:
                sum(p.sum().real * (1 + 2 * roundel.rank()) for p in model).backward()
            optimizer.step()
        assert all((p == -1).all() for p in model)

    ranks(2).run(work)


def test_parameters_may_be_added_frozen_and_unfrozen(ranks):
    def work():
        model = network(roundel.rank())
        model[0].requires_grad_(False)
        optimizer = roundel.DiLoCo(sgd(model[:3]), model, **OPTIONS)
        train(model, optimizer, range(4))
        model[4] = nn.Linear(331, 3).double()
        optimizer.add_param_group({"params": model[4].parameters()})
        model[0].requires_grad_()
        train(model, optimizer, range(4, 9))
        model[2].requires_grad_(False)
        train(model, optimizer, [9])
        frozen = weights(model[2])
        train(model, optimizer, range(10, 16))
        assert torch.equal(weights(model[2]), frozen)
        for group in optimizer.param_groups:
            group["lr"] = 0
        return frozen, train(model, optimizer, range(6))  # A round then leaves nothing apart.

    frozen, rest = zip(*ranks("aba").run(work), strict=True)
    assert_same_bits(frozen)
    assert_close(rest, [rest[0]] * 3)


def test_weights_that_the_script_sets_are_no_change_to_amplify(ranks):
    def work():
        model = network()
        optimizer = roundel.DiLoCo(sgd(model), model, **OPTIONS)
        for seed in (1, 2):
            model.load_state_dict(network(seed).state_dict())
            optimizer.zero_grad()
            for _ in range(8):
                optimizer.step()
            assert torch.equal(weights(model), weights(network(seed)))
            train(model, optimizer, range(5))
            optimizer.average_replicas()

    ranks(2).run(work)


def test_two_optimizers_closures_and_accumulation_equal_one_plain_loop(ranks):
    def work():
        plain, model = network(), network()
        options = OPTIONS | {"every": 1, "delay": 0}
        train(plain, roundel.DiLoCo(sgd(plain), plain, **options), range(3))
        first, second = (
            roundel.DiLoCo(sgd(part), model, backward_passes_per_step=2, **options)
            for part in (model[:2], model[2:])
        )
        for step in range(3):

            def closure(step=step):
                model.zero_grad()
                for _ in range(2):
                    (diloco.loss_of(model, step, roundel.rank()) / 2).backward()

            first.step(closure)
            second.step()
        assert_close([weights(model)], [weights(plain)])

    ranks("aba").run(work)


def test_it_takes_over_from_exact_training_and_ends_without_a_complaint(ranks):
    def work():
        results = []
        for rewrap in (True, False):
            model = network()
            optimizer = roundel.DistributedOptimizer(
                torch.optim.SGD(model.parameters(), 0.01), model
            )
            train(model, optimizer, range(3))
            if not rewrap:
                model = copy.deepcopy(model)
                optimizer = torch.optim.SGD(model.parameters(), 0.01)
            results.append(train(model, roundel.DiLoCo(optimizer, model, **OPTIONS), range(3, 12)))
        assert_same_bits(results)
        with logged() as messages:
            roundel.join()
            roundel.shutdown()
        assert not messages
        return results[0]

    first, other_host, neighbour = ranks("aba").run(work)
    assert torch.equal(first, neighbour) and not torch.equal(first, other_host)
