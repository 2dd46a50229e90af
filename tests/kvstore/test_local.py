"""Stores of one process."""

import logging
import threading

import numpy as np
import pytest
import torch

from roundel import kvstore
from roundel.kvstore._summing import tree_steps

STORES = [("local", None), ("device", False), ("device", True)]


def pulled(store, key, shape, dtype=torch.float32):
    store.pull(key, out := torch.empty(shape, dtype=dtype))
    return out


@pytest.fixture
def store():
    store = kvstore.create("device")
    store.init(["a", "b"], [torch.ones(2, 3), torch.zeros(5)])
    return store


@pytest.mark.parametrize(("kind", "tree"), STORES)
@pytest.mark.parametrize("devices", [1, 2, 3, 7])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_a_push_counts_each_device_once(kind, tree, devices, shape):
    base = torch.arange(1, np.prod(shape, dtype=int) + 1).view(shape)
    parts = [base << device for device in range(devices)]
    store = kvstore.create(kind, tree=tree)
    store.init(3, torch.full(shape, 9))
    store.push(3, parts)
    store.pull(3, outs := [torch.empty(shape), torch.empty(shape, dtype=torch.int64)])
    assert all(torch.equal(out.long(), base * (2**devices - 1)) for out in outs)
    assert all(torch.equal(part, base << device) for device, part in enumerate(parts))
    assert (store.type, store.rank, store.num_workers) == (kind, 0, 1)


def test_lists_of_keys_and_a_repeated_key(store):
    store.push(["b", "a", "b"], [torch.ones(5), [torch.ones(2, 3)] * 2, [torch.ones(5)] * 2])
    store.pull(("a", "b"), outs := [torch.empty(2, 3), np.empty(5)])
    assert (outs[0] == 2).all() and (outs[1] == 3).all()


def test_strided_tensors_and_arrays():
    value = np.arange(12.0).reshape(3, 4)
    store = kvstore.create()
    store.init(0, value.T)
    store.push(0, [value.T[::-1], torch.tensor(value).T, value.T.astype(">f4")])
    store.pull(0, outs := [np.zeros((3, 4), np.float16).T, torch.zeros(4, 6)[:, ::2]])
    for out in outs:
        np.testing.assert_array_equal(out, value.T[::-1] + 2 * value.T)


def test_pushpull_gives_the_sum_or_the_weights(store):
    store.pushpull("b", values := [torch.ones(5), torch.ones(5)])
    assert all((value == 2).all() for value in values)
    store.set_updater(lambda key, summed, stored: stored.sub_(summed))
    store.pushpull("b", values, out := torch.empty(5))
    assert (out == -2).all() and (values[0] == 2).all()
    store.pushpull("b", values)
    assert all((value == -6).all() for value in values)


def test_broadcast_is_init_and_pull(store):
    store.broadcast("c", torch.arange(3.0), outs := [torch.empty(3), torch.empty(3)])
    assert all(out.tolist() == [0, 1, 2] for out in outs)
    with pytest.raises(ValueError, match="has the key 'c' already"):
        store.broadcast("c", torch.ones(3), outs)


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize(("kind", "tree"), STORES)
def test_no_array_is_aliased(make, kind, tree):
    first, pushed, out = make(3), make(3), make(3)
    store = kvstore.create(kind, tree=tree)
    store.init(0, first)
    first += 1
    assert (pulled(store, 0, 3) == 1).all()
    store.push(0, pushed)
    store.pull(0, out)
    pushed += 1
    out += 1
    assert (pulled(store, 0, 3) == 1).all()

    def spoil(key, summed, stored):
        assert type(summed) is type(stored) is type(first)
        stored += summed
        summed *= 0

    store._set_updater(spoil)
    store.push(0, pushed)
    assert (pushed == 2).all() and (pulled(store, 0, 3) == 3).all()


def test_an_updaters_exception_is_raised_and_costs_no_other_key(store):
    def update(key, summed, stored):
        stored += summed / {"b": 1}[key]

    store.set_updater(update)
    with pytest.raises(KeyError) as caught:
        store.push(["a", "b"], [torch.ones(2, 3), torch.ones(5)])
    assert caught.value.__notes__ == ["In the updater, for a push to key 'a'."]
    assert (pulled(store, "b", 5) == 1).all()


def test_a_higher_priority_goes_first():
    store, order = kvstore.create(), []
    store.init(range(4), [torch.zeros(1)] * 4)
    store.set_updater(lambda key, summed, stored: order.append(key))
    store.push(range(4), [torch.zeros(1)] * 4, priority=[-1, 5, -1, 0])
    assert order == [1, 3, 0, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("tree", [False, True])
def test_half_values_are_added_in_float32(dtype, master_weights, tree):
    store = kvstore.create("device", tree=tree, master_weights=master_weights)
    store.init(0, torch.zeros(1, dtype=dtype))
    store.push(0, [torch.tensor([x], dtype=dtype) for x in (49152, 49152, 1, -49152, -49152)])
    assert pulled(store, 0, 1, dtype) == 1
    assert store.parameters()[0].dtype == (torch.float32 if master_weights else dtype)


def test_parameters_can_be_pulled_into_and_autograd_sees_it(store):
    weight = torch.nn.Parameter(torch.ones(5))
    loss = (weight * weight).sum()
    store.pull("b", weight)
    assert (weight == 0).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_leaves_no_trace(store):
    with torch.inference_mode():
        store.push("b", value := torch.ones(5))
    store.set_optimizer(torch.optim.SGD(store.parameters(), lr=0.25))
    store.pushpull("b", value)
    assert (value == 0.75).all()


def test_threads_lose_no_push(store):
    store.set_updater(lambda key, summed, stored: stored.copy_(stored + summed))
    threads = [
        threading.Thread(target=lambda: [store.push("b", torch.ones(5)) for _ in range(100)])
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (pulled(store, "b", 5) == 400).all()


def test_the_tree_follows_the_links():
    gpus = [torch.device("cuda", i) for i in range(8)]
    steps = tree_steps(gpus, gpus[1], lambda a, b: a.index % 2 == b.index % 2)
    assert [(a, b) for a, b in steps if a % 2 != b % 2] == steps[-1:] == [(1, 0)]
    assert sorted(b for _, b in steps) == [0, *range(2, 8)]
    assert len({gpu for step in steps[:4] for gpu in step}) == 8


def test_the_environment_turns_the_tree_on(monkeypatch):
    def total(**options):
        store = kvstore.create("device", **options)
        store.init(0, torch.zeros(()))
        store.push(0, [torch.tensor(x) for x in (2.0**24, 0.0, 1.0, 1.0)])
        return pulled(store, 0, ()) - 2**24

    assert total() == 0
    monkeypatch.setenv("MXNET_KVSTORE_USETREE", " 1\r")
    assert (total(), total(tree=False)) == (2, 0)
    monkeypatch.setenv("MXNET_KVSTORE_USETREE", "tree")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        total()


def test_row_sparse_pushes_sum_over_the_union_of_rows(caplog):
    def rows(*ids):
        return torch.sparse_coo_tensor(
            [ids], torch.ones(len(ids), 2), (5, 2), check_invariants=True
        )

    store = kvstore.create("device")
    store.init("e", torch.ones(5, 2).to_sparse(1))
    store.push("e", [rows(3, 1, 3), rows(3, 4), rows(0).to_dense().to_sparse()])
    assert pulled(store, "e", (5, 2))[:, 0].tolist() == [1, 1, 0, 3, 1]
    store.push("e", [rows(3), torch.arange(10.0).view(5, 2)])

    store.row_sparse_pull("e", outs := [rows(0), np.ones((5, 2))], row_ids=np.array([3.0, 1, 3]))
    assert outs[0].coalesce().indices().tolist() == [[1, 3]]
    assert outs[0].to_dense()[:, 0].tolist() == outs[1][:, 0].tolist() == [0, 2, 0, 7, 0]
    store.row_sparse_pull(["e"], [outs], row_ids=[[], torch.tensor([[4]])])
    assert not outs[0].to_dense().any() and outs[1][:, 0].tolist() == [0, 0, 0, 0, 8]

    with caplog.at_level(logging.WARNING, "roundel"):
        store.pull("e", outs[0])
    assert "skips the sparse output of key 'e'" in caplog.text and not outs[0].to_dense().any()
    store.pull("e", outs[0], ignore_sparse=False)
    assert outs[0].to_dense()[:, 0].tolist() == [0, 2, 4, 7, 8]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lokal", {}, "no store of type 'lokal'. The types are local, device, dist_sync,"),
        ("dist_async", {}, "use 'dist_sync'"),
        ("nccl", {}, "Use 'device'"),
        ("local", {"tree": True}, "no use for a tree"),
    ],
)
def test_bad_types(name, options, message):
    with pytest.raises(ValueError, match=message):
        kvstore.create(name, **options)


A, B = torch.full((2, 3), 7.0), torch.full((5,), 7.0)
MISTAKES = [
    (lambda s: s.init(["c", "a"], [A, A]), ValueError, "has the key 'a' already"),
    (lambda s: s.init(["c", "c"], [A, A]), ValueError, "has the key 'c' already"),
    (lambda s: s.init("c", [A, A]), ValueError, "takes one array"),
    (lambda s: s.init(1, A), TypeError, "all int or all str"),
    (lambda s: s.init("c" * 2000, A), ValueError, "the limit is 1,024"),
    (lambda s: s.push(np.int64(1), A), TypeError, "Python int or str, not int64"),
    (lambda s: s.push(1, A), TypeError, "all int or all str"),
    (lambda s: s.push(["a", "c"], [A, A]), KeyError, "no key 'c'"),
    (lambda s: s.push(["a", "b"], [A, A]), ValueError, r"'b' has the shape \(5,\), and the array"),
    (lambda s: s.push(["a", "b"], A), ValueError, "2 keys need a list"),
    (lambda s: s.push("a", []), ValueError, "not an empty list"),
    (lambda s: s.push("a", [A, None]), ValueError, "not None"),
    (lambda s: s.push("a", 1.0), TypeError, "not float"),
    (lambda s: s.push("a", A * 1j), TypeError, "would be truncated"),
    (lambda s: s.push("a", A, priority=[1, 2]), ValueError, "priority is an integer"),
    (lambda s: s.pull("a"), ValueError, "needs `out`"),
    (lambda s: s.pull("a", torch.empty(6)), ValueError, "has the shape"),
    (lambda s: s.pull("b", torch.empty(1).expand(5)), ValueError, "expanded"),
    (lambda s: s.pushpull("a", A, torch.empty(6)), ValueError, "has the shape"),
    (lambda s: s.broadcast("c", A, torch.empty(6)), ValueError, "has the shape"),
    (lambda s: s.row_sparse_pull("b", B, row_ids=[5]), IndexError, "5 rows, and no row 5"),
    (lambda s: s.row_sparse_pull("b", B, row_ids=[-1]), IndexError, "no row -1"),
    (lambda s: s.row_sparse_pull("b", B, row_ids=[0.5]), TypeError, "whole numbers"),
    (lambda s: s.row_sparse_pull("b", B), TypeError, "array of integers, not None"),
    (lambda s: s.row_sparse_pull("b", B, row_ids=[[0], [1]]), ValueError, "2 arrays of row ids"),
    (lambda s: s.set_updater(3), TypeError, "takes a function"),
    (lambda s: s.is_capable("flying"), ValueError, "only capability"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(store, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(store)
    assert [(key, value.unique().item()) for key, value in store.named_parameters()] == [
        ("a", 1),
        ("b", 0),
    ]
