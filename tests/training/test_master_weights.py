"""Half parameters that are updated through float32 copies."""

import copy

import pytest
import torch
from torch import nn

import roundel
from tests.support.training import Net, Rank, assert_same_bits, loss_of, snapshot, train


def start(dtype=torch.bfloat16, kind=torch.optim.Adam, seed=0, **options):
    model = Net(seed).to(dtype)
    optimizer = kind(model.parameters(), 1e-3, **options)
    return model, Rank().wrap(optimizer, model, master_weights=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [1, 2, "aab"])
def test_the_update_gets_the_unrounded_average(ranks, layout, dtype):
    def work():
        model, optimizer = start(dtype)
        return train(Rank(), model, optimizer, 5)

    job = ranks(layout)
    model, masters = Net().to(dtype), Net().to(dtype).float()
    optimizer = torch.optim.Adam(masters.parameters(), 1e-3)
    used = [name for name, _ in model.named_parameters() if "spare" not in name]
    for step in range(5):
        halves = [model.get_parameter(name) for name in used]
        each = [torch.autograd.grad(loss_of(model, step, r), halves) for r in range(job.size)]
        for name, grads in zip(used, zip(*each, strict=True), strict=True):
            masters.get_parameter(name).grad = torch.stack(grads).float().mean(0)
        optimizer.step()
        model.load_state_dict(masters.state_dict())
    expected = snapshot(masters, optimizer)
    for index, name in enumerate(used):
        expected["state"][index]["master_weight"] = expected["weights"][name]
    expected["weights"] = model.state_dict()

    results = job.run(work)
    assert_same_bits(results)
    torch.testing.assert_close(results[0], expected)


def test_small_updates_add_up_and_the_users_changes_are_kept(alone):
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = roundel.DistributedOptimizer(torch.optim.SGD([weight], 2**-12), master_weights=True)

    def closure():
        assert weight.dtype == torch.bfloat16
        optimizer.zero_grad()
        weight.sum().backward()

    for step in range(64):
        if step == 60:
            weight.data[1] = 0
        optimizer.step(closure)
    assert weight.tolist() == [1 - 2**-6, -(2**-10)]


def test_the_copies_are_saved_restored_and_broadcast(ranks):
    def work():
        who, (model, optimizer) = Rank(), start()
        train(who, model, optimizer, 3)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        expected = train(who, model, optimizer, 3)

        model, optimizer = start(seed=1)
        if roundel.rank() == 0:
            optimizer.load_state_dict(state)
            model.load_state_dict(weights)
        roundel.broadcast_optimizer_state(optimizer)
        roundel.broadcast_parameters(model)
        assert_same_bits([expected, train(who, model, optimizer, 3)])

    ranks(2).run(work)


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.Adagrad, {}), (torch.optim.AdamW, {"fused": True})]
)
def test_grad_scaler_and_clipping_work_on_float16(ranks, kind, options):
    def work():
        model, optimizer = start(torch.float16, kind, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step, roundel.rank()).float()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), optimizer.state_dict()["state"][0]

    results = ranks(2).run(work)
    assert_same_bits(results)
    scale, state = results[0]
    assert scale * 2 ** (8 - state["step"]) == 2**17 and 0 < state["step"] < 8
    assert {value.dtype for value in state.values()} == {torch.float32}
