"""2-bit compression, against a plain reading of its rule."""

import pytest
import torch

import roundel
from roundel import kvstore
from roundel._collectives import start
from roundel.kvstore import _peers, _two_bit


def gradient(step, sender, length):
    generator = torch.Generator().manual_seed(100 * step + sender)
    return torch.randint(-8, 9, (length,), generator=generator) / 16


def expected_sums(gradients, threshold):
    """`gradients[step][sender]` is what is compressed."""
    residuals = torch.zeros_like(torch.stack(gradients[0]))
    for step in gradients:
        residuals += torch.stack(step)
        sent = threshold * ((residuals >= threshold).float() - (residuals <= -threshold).float())
        residuals -= sent
        yield sent.sum(0)


def compressing(kind, value, **params):
    store = kvstore.create(kind)
    store.set_gradient_compression({"type": "2bit", **params})
    store.init(0, value)
    return store


def sum_of(store, values):
    store.pushpull(0, values, out := torch.empty_like(values[0]))
    return out


def test_mxnets_example():
    store = compressing("device", torch.tensor([0.3]))
    assert store.parameters()[0] == 0.3
    assert [sum_of(store, [torch.tensor([0.2])] * 2).item() for _ in range(4)] == [0, 0, 1, 0]


@pytest.mark.parametrize("length", [0, 1, 3, 4, 101])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_each_device_has_its_own_residual(length, dtype):
    gradients = [[gradient(step, device, length) for device in range(3)] for step in range(6)]
    store = compressing("device", torch.zeros(length, dtype=dtype), threshold=0.25)
    for step, expected in zip(gradients, expected_sums(gradients, 0.25), strict=True):
        assert torch.equal(sum_of(store, [g.to(dtype) for g in step]).float(), expected)


@pytest.mark.parametrize("senders", [127, 128, 300])
def test_counts_do_not_overflow(senders):
    signs = _two_bit.as_integers(torch.tensor([1.0, -1.0, 0.0]), senders)
    totals = signs.expand(senders, -1).sum(0, dtype=signs.dtype)
    assert _two_bit.from_integers(totals).tolist() == [senders, -senders, 0]


@pytest.mark.parametrize(("layout", "most_to_gather", "sent"), [("aab", 8, 264), (3, 2, 1002)])
def test_workers_compress_their_local_sum(ranks, layout, most_to_gather, sent):
    def work():
        store, sizes = compressing("dist_sync_device", torch.zeros(1001)), []
        submit = start._submit

        def watch(engine, request, *rest):
            sizes.append(request.inputs[0].nbytes)
            return submit(engine, request, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_peers, "_MOST_RANKS_TO_GATHER", most_to_gather)
            patch.setattr(start, "_submit", watch)
            own = [[gradient(s, 2 * store.rank + d, 1001) for d in range(2)] for s in range(5)]
            return [sum_of(store, step) for step in own], sizes

    local = [
        [gradient(s, 2 * r, 1001) + gradient(s, 2 * r + 1, 1001) for r in range(3)]
        for s in range(5)
    ]
    for sums, sizes in ranks(layout).run(work):
        assert torch.equal(torch.stack(sums), torch.stack([*expected_sums(local, 0.5)]))
        assert sizes == [sent] * 5


@pytest.mark.parametrize(
    ("bad", "most_to_gather"), [(torch.nan, 8), (torch.inf, 8), (torch.inf, 1)]
)
def test_an_overflow_shows_on_every_rank_and_does_not_stick(ranks, bad, most_to_gather):
    def work():
        store = compressing("dist_sync", torch.zeros(600))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_peers, "_MOST_RANKS_TO_GATHER", most_to_gather)
            first = sum_of(store, [torch.tensor([bad if roundel.rank() else 0.0] + [0.0] * 599)])
            return first, sum_of(store, [torch.tensor([-0.5, 0.5] * 300)])

    for first, second in ranks(2).run(work):
        assert first.isnan().all() and second.tolist() == [-1, 1] * 300


def test_integers_and_sparse_pushes_stay_exact():
    assert sum_of(compressing("device", torch.tensor([0])), [torch.tensor([3])] * 2) == 6
    store = compressing("device", torch.zeros(2))
    assert sum_of(store, [torch.tensor([0, 0.125]).to_sparse()]).to_dense().tolist() == [0, 0.125]


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("device", {"type": "1bit"}, "takes {'type': '2bit'"),
        ("device", "2bit", "takes {'type': '2bit'"),
        ("device", {"type": "2bit", "threshold": 0}, "above 0, not 0"),
        ("device", {"type": "2bit", "threshold": "much"}, "above 0, not 'much'"),
        ("device", {"type": "2bit", "treshold": 1}, "not 'treshold'"),
        ("local", {"type": "2bit"}, "sends nothing to compress"),
    ],
)
def test_bad_parameters(kind, params, message):
    with pytest.raises(ValueError, match=message):
        kvstore.create(kind).set_gradient_compression(params)
