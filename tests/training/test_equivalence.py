"""N ranks compute what one process would: weights, optimizer state and `grad is None`."""

import random
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundel
from tests.support.training import Net, batch, equals_one_process, loss_of, snapshot, train


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", [1, 2, 3, 5, "aab"])
def test_ranks_equal_one_process_after_20_steps(ranks, layout, overlap):
    def loop(who):
        model = Net(seed=who.ranks[0])  # Wrapping copies rank 0's.
        return train(who, model, who.wrap(torch.optim.AdamW(model.parameters(), 0.01), model), 20)

    result = equals_one_process(ranks(layout), loop, overlap=overlap)
    assert result["grads"]["spare.weight"] is False


def test_every_optimizer_of_pytorch_keeps_its_state_when_wrapped(ranks):
    names = set(torch.optim.__all__) - {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
    kinds = {n: k for n in sorted(names) if isinstance(k := getattr(torch.optim, n), type)}
    kinds |= {f"fused {n}": partial(kinds[n], fused=True) for n in ("SGD", "Adam", "Adagrad")}
    kinds["Nesterov"] = partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True)

    def loop(who):
        results = {}
        for name, kind in kinds.items():
            model = Net()
            optimizer = kind(model.parameters(), lr=0.01)
            loss_of(model, 99, 0).backward()
            optimizer.step()
            results[name] = train(who, model, who.wrap(optimizer, model), 3)
        return results

    assert len(equals_one_process(ranks(2), loop, tolerance=1e-7)) > 12


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("bucket_bytes", [1, 10**6])
def test_a_block_checkpointed_twice_with_an_unused_head(ranks, reentrant, bucket_bytes):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1), model)

        def loss(step, rank):
            hidden = model.body[0](batch(step, rank))
            for _ in range(2 if step else rank + 1):
                hidden = checkpoint(model.body[2], hidden, use_reentrant=reentrant).tanh()
            return model.head(model.body[2](hidden)).square().mean()

        for step in range(3):
            optimizer.zero_grad()
            who.mean(partial(loss, step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        return snapshot(model, optimizer)

    equals_one_process(ranks(3), loop, bucket_bytes=bucket_bytes)


def test_a_model_that_is_checkpointed_whole(ranks):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)

        def loss(rank):
            hidden = checkpoint(model.body, batch(0, rank).requires_grad_(), use_reentrant=True)
            return checkpoint(model.head, hidden, use_reentrant=True).square().mean()

        who.mean(loss).backward()
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop)


@pytest.mark.parametrize("op", ["average", "sum"])
@pytest.mark.parametrize("layout", [3, "ab"])
def test_random_schedules(ranks, layout, op):
    """Passes, no_sync(), clearing, freezing, clipping and parameters that only some ranks use."""

    def run(who, seed):
        dice = random.Random(seed)
        torch.manual_seed(seed)
        model = nn.ParameterList(torch.randn(dice.choice([0, 1, 3, 17])).double() for _ in range(7))
        optimizer = who.wrap(
            torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1),
            model,
            op=op,
            backward_passes_per_step=dice.choice([1, 1, 2, 3]),
            bucket_bytes=dice.choice([1, 60, 10**6]),
            overlap=dice.random() < 0.8,
        )

        def backward():
            uses = [[0, *dice.sample(range(1, 7), dice.randrange(4))] for _ in range(who.size)]
            shift = dice.random()

            def loss(rank):
                return sum((model[i] * (rank + shift)).sin().sum() for i in uses[rank])

            (who.total if op == "sum" else who.mean)(loss).backward()

        for _ in range(6):
            model[dice.randrange(1, 7)].requires_grad_(dice.random() < 0.5)
            for _ in range(dice.randrange(5)):
                if (choice := dice.random()) < 0.2:
                    with optimizer.no_sync():
                        backward()
                elif choice < 0.4:
                    dice.choice([model, optimizer]).zero_grad(dice.random() < 0.5)
                else:
                    backward()
            if dice.random() < 0.3:
                optimizer.synchronize()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if dice.random() < 0.8:
                dice.choice([model, optimizer]).zero_grad(dice.random() < 0.5)
        return snapshot(model, optimizer)

    seeds = range(25 if layout == 3 else 6)
    equals_one_process(ranks(layout), lambda who: {seed: run(who, seed) for seed in seeds})


def test_parameters_that_are_unfrozen_or_added_later(ranks):
    def loop(who):
        model = Net()
        model.body.requires_grad_(False)
        optimizer = who.wrap(torch.optim.Adam(model.body.parameters(), 0.01), model)
        optimizer.add_param_group({"params": model.head.weight, "lr": 0.1})
        train(who, model, optimizer, 2)
        model.body.requires_grad_(True)
        train(who, model, optimizer, 2)
        optimizer.param_groups[1]["params"].append(model.head.bias)
        return train(who, model, optimizer, 2)

    equals_one_process(ranks(3), loop)


def test_gradients_that_share_memory_with_each_other_or_with_autograd(ranks):
    def loop(who):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(5).double() for _ in range(5))
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model, op="sum")
        a, b, c, d, e = model

        def loss(rank):
            x = batch(0, rank, rows=1)
            return ((c[None].exp() + a[None] + b[None]) * x).sum() + (
                torch.cat([d, e]) * x.repeat(1, 2)
            ).sum()

        who.total(loss).backward()
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop, bucket_bytes=1)


def test_channels_last_is_reduced_where_it_lies(ranks):
    def loop(who):
        torch.manual_seed(who.ranks[0])
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 2, 1)).double()
        model.to(memory_format=torch.channels_last)
        weight, addresses = model[0].weight, []
        weight.register_post_accumulate_grad_hook(lambda p: addresses.append(p.grad.data_ptr()))
        optimizer = who.wrap(torch.optim.Adam(model.parameters(), 0.01), model)

        def loss(step, rank):
            x = batch(step, rank, rows=15).view(1, 3, 5, 5)
            return model(x.contiguous(memory_format=torch.channels_last)).square().mean()

        for step in range(3):
            optimizer.zero_grad()
            who.mean(partial(loss, step)).backward()
            optimizer.step()
        assert weight.grad.data_ptr() == addresses[-1]
        for tensor in weight, weight.grad:
            assert tensor.is_contiguous(memory_format=torch.channels_last)
        return snapshot(model, optimizer)

    equals_one_process(ranks(3), loop)


@pytest.mark.parametrize("op", ["average", "sum"])
@pytest.mark.parametrize("bucket_bytes", [1, 10**6])
def test_sparse_gradients_on_some_ranks_or_none(ranks, bucket_bytes, op):
    def loop(who):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(11, 5, sparse=True) for _ in range(3)] + [Net()])
        optimizer = who.wrap(torch.optim.SGD(model.double().parameters(), 0.1), model, op=op)

        def loss(step, rank):
            x = model[0](torch.tensor([rank, step, step]))
            return model[3](x + model[1](torch.tensor([step])) if rank else x).square().mean()

        for step in range(4):
            if step % 2 == 0:
                optimizer.zero_grad()
            (who.total if op == "sum" else who.mean)(partial(loss, step)).backward()
            optimizer.step()
        assert model[0].weight.grad.is_sparse and model[1].weight.grad.is_sparse
        return snapshot(model, optimizer)

    equals_one_process(ranks(3), loop, bucket_bytes=bucket_bytes)


def test_complex_and_mixed_dtypes(ranks):
    def loop(who):
        torch.manual_seed(0)
        dtypes = torch.complex128, torch.float32, torch.float64
        model = nn.ParameterList(torch.randn(5, dtype=dtype) for dtype in dtypes)
        optimizer = who.wrap(torch.optim.Adam(model.parameters(), 0.1), model)
        who.mean(lambda rank: sum((p + batch(0, rank)).abs().sum() for p in model)).backward()
        optimizer.step()
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop, tolerance=1e-5)


@pytest.mark.parametrize("compiled_autograd", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_compiled_model(fresh_ranks, compiled_autograd):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        if len(who.ranks) > 1:
            return train(who, model, optimizer, 3)
        with import_module("torch._dynamo.config").patch(compiled_autograd=compiled_autograd):
            compiled = torch.compile(model, backend="aot_eager")
            backward = torch.Tensor.backward
            if compiled_autograd:
                backward = torch.compile(lambda loss: loss.backward(), backend="eager")
            for step in range(3):
                optimizer.zero_grad()
                backward(loss_of(compiled, step, roundel.rank()))
                optimizer.step()
        return snapshot(model, optimizer)

    equals_one_process(fresh_ranks(2), loop)
