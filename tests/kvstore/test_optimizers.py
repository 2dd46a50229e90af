"""Optimizers in a store, against the same optimizers on their own."""

import pytest
import torch
from torch import optim

from roundel import kvstore

OPTIMIZERS = {
    name: getattr(optim, name)
    for name in optim.__all__
    if name[0].isupper() and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
OPTIMIZERS["fused"] = lambda params, lr: optim.AdamW(params, torch.tensor(lr), fused=True)
OPTIMIZERS["momentum"] = lambda params, lr: optim.SGD(params, lr, 0.9, weight_decay=0.1)
BY_ROWS = [
    "momentum",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
]


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stocked(*values, **options):
    store = kvstore.create("device", **options)
    store.init(range(len(values)), values)
    return store


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_steps_only_the_pushed_keys(name):
    plain = [random(key, 3, 5).requires_grad_() for key in range(3)]
    store = stocked(*plain)
    ours, theirs = (
        OPTIMIZERS[name]([{"params": own[:2]}, {"params": own[2:], "lr": 0.03}], lr=0.01)
        for own in (store.parameters(), plain)
    )
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, theirs)]
    store.set_optimizer(ours, rescale_grad=0.5, clip_gradient=0.75)
    for step, keys in enumerate([[0, 1, 2], [2], [1, 0], [0, 2]]):
        parts = [[random(10 * step + key + device, 3, 5) for device in (0, 5)] for key in keys]
        store.push(keys, parts)
        theirs.zero_grad()
        for key, (a, b) in zip(keys, parts, strict=True):
            plain[key].grad = ((a + b) * 0.5).clamp(-0.75, 0.75)
        theirs.step()
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(store.parameters(), plain, rtol=0, atol=0)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("master_weights", "expected"), [(True, 1 - 2**-7), (False, 1)])
def test_master_weights_keep_small_steps(dtype, master_weights, expected):
    weight = torch.ones(1, dtype=dtype)
    store = stocked(weight, master_weights=master_weights)
    store.set_optimizer(optim.SGD(store.parameters(), lr=2**-14))
    for _ in range(128):
        store.pushpull(0, torch.ones_like(weight), weight)
    assert weight == expected


def rows(ids, values):
    return torch.sparse_coo_tensor([ids], values, (6, 2), check_invariants=True)


@pytest.mark.parametrize("name", BY_ROWS)
def test_a_sparse_push_leaves_other_rows_untouched(name):
    first = random(0, 6, 2)
    store, plain = stocked(first), first[[1, 4]].requires_grad_()
    ours, theirs = (OPTIMIZERS[name](own, lr=0.1) for own in (store.parameters(), [plain]))
    store.set_optimizer(ours, rescale_grad=2)
    for step in range(3):
        store.push(0, rows([4, 1], random(step, 2, 2)))
        plain.grad = 2 * random(step, 2, 2).flip(0)
        theirs.step()
    (stored,) = store.parameters()
    torch.testing.assert_close(stored[[1, 4]], plain)
    assert torch.equal(stored[[0, 2, 3, 5]], first[[0, 2, 3, 5]])
    store.push(0, rows([0], torch.ones(1, 2)))
    store.push(0, torch.zeros(6, 2).to_sparse(1))
    torch.testing.assert_close(stored[[1, 4]], plain)


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Rprop])
def test_sparse_pushes_to_other_optimizers(make):
    plain = random(0, 6, 2).requires_grad_()
    store, theirs = stocked(plain), make([plain])
    store.set_optimizer(make(store.parameters()))
    for ids in ([0, 3], [3, 5]):
        gradient = rows(ids, random(1, 2, 2))
        store.push(0, gradient)
        plain.grad = gradient if make is optim.SparseAdam else gradient.to_dense()
        theirs.step()
    assert torch.equal(store.parameters()[0], plain)


def test_a_key_added_later_needs_a_place_in_the_optimizer():
    store = stocked(torch.zeros(1))
    store.set_optimizer(optimizer := optim.SGD(store.parameters(), lr=1))
    store.init(1, torch.zeros(1))
    with pytest.raises(ValueError, match=r"add_param_group\(\{'params': store.parameters\(1\)"):
        store.push([0, 1], [torch.ones(1)] * 2)
    optimizer.add_param_group({"params": store.parameters(1), "lr": 2})
    store.push([0, 1], [torch.ones(1)] * 2)
    assert store.parameters() == [-1, -2]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda own: optim.SGD([torch.zeros(1)]), {}, r"build the optimizer on store.parameters"),
        (optim.LBFGS, {}, "LBFGS evaluates the loss itself"),
        (lambda own: "sgd", {}, "takes a torch.optim optimizer"),
        (optim.SGD, {"rescale_grad": float("inf")}, "must be finite"),
        (optim.SGD, {"clip_gradient": 0}, "must be above 0"),
    ],
)
def test_bad_optimizers(make, options, message):
    store = stocked(torch.zeros(1))
    with pytest.raises((TypeError, ValueError), match=message):
        store.set_optimizer(make(store.parameters()), **options)
