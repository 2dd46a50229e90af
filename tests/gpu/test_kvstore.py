"""Stores on CUDA tensors. With one GPU, the other "device" is the host."""

import pytest
import torch

import roundel
from roundel import kvstore

pytestmark = pytest.mark.gpu


def random(seed, device="cpu"):
    """Multiples of 1/16, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-16, 17, (101, 3), generator=generator) / 16).to(device)


def train(kind, devices, dtype, *, compress=False, sparse=False, wrap=False, **options):
    rank = roundel.rank()
    store = kvstore.create(kind, **options)
    weights = [random(rank, device).to(dtype) for device in devices]
    store.init(0, weights[0])
    optimizer = torch.optim.SGD(store.parameters(), lr=0.125, momentum=0.5, weight_decay=0.25)
    store.set_optimizer(roundel.DistributedOptimizer(optimizer) if wrap else optimizer)
    if compress:
        store.set_gradient_compression({"type": "2bit"})
    for step in range(3):
        parts = [random(100 * step + 10 * rank + i, d).to(dtype) for i, d in enumerate(devices)]
        store.push(0, [part.to_sparse(1) for part in parts] if sparse else parts)
        for part in parts:
            part.fill_(torch.nan)  # The store has read it, in the order of the stream.
        store.pull(0, weights)
    return store.parameters()[0].device.type, [weight.cpu() for weight in weights]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("local", {}),
        ("device", {"tree": True}),
        ("device", {"compress": True}),
        ("device", {"wrap": True}),
        ("dist_sync", {}),
        ("dist_sync_device", {}),
        ("dist_sync_device", {"compress": True}),
        ("dist_sync_device", {"sparse": True}),
    ],
    ids=str,
)
def test_cuda_gives_what_the_cpu_gives(ranks, kind, options, dtype):
    def work():
        gpu = roundel.device()
        home, found = train(kind, [gpu, "cpu", gpu], dtype, **options)
        assert home == ("cuda" if kind.endswith("device") else "cpu")
        torch.testing.assert_close(found, train(kind, ["cpu"] * 3, dtype, **options)[1])

    ranks(2).run(work)


def test_saved_state_returns_to_the_gpu(tmp_path):
    def make():
        store = kvstore.create("device")
        store.init(0, random(0, "cuda").half())
        store.set_optimizer(optimizer := torch.optim.Adam(store.parameters(), fused=True))
        return store, optimizer

    (store, optimizer), (resumed, resumed_optimizer) = make(), make()
    store.push(0, random(1, "cuda"))
    store.save_optimizer_states(tmp_path / "state")
    resumed.load_optimizer_states(tmp_path / "state")
    states = [each.state_dict()["state"] for each in (optimizer, resumed_optimizer)]
    torch.testing.assert_close(*states)
