"""Small models and batches, in float64 so that N ranks can be held to one process closely."""

import contextlib
import functools

import torch
from torch import nn

import roundel


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh())
        self.head = nn.Linear(7, 3)
        self.spare = nn.Linear(7, 3)
        self.double()

    def forward(self, x, spare=False):
        return (self.spare if spare else self.head)(self.body(x))


def batch(step, rank, rows=4):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(rows, 5, generator=generator, dtype=torch.float64)


def loss_of(model, step, rank, **options):
    x = batch(step, rank).to(next(model.parameters()).dtype)
    return (model(x, **options) - x[:, :3]).square().mean()


def snapshot(model, optimizer):
    state = optimizer.state_dict()["state"]
    return {
        "weights": {name: p.detach().clone() for name, p in model.named_parameters()},
        "grads": {n: p.grad is not None and p.grad.to_dense() for n, p in model.named_parameters()},
        "state": _dense(state),
    }


def _dense(value):
    if isinstance(value, dict):
        return {key: _dense(item) for key, item in value.items()}
    return value.to_dense() if isinstance(value, torch.Tensor) else value


class OneProcess:
    """Stands where a test's loop expects a rank, and plays all of them."""

    def __init__(self, size):
        self.ranks = range(size)
        self.size = size

    def wrap(self, optimizer, model=None, **options):
        optimizer.no_sync = contextlib.nullcontext
        optimizer.synchronize = lambda: None
        return optimizer

    def mean(self, loss_of_rank):
        return sum(loss_of_rank(rank) for rank in self.ranks) / len(self.ranks)

    def total(self, loss_of_rank):
        return sum(loss_of_rank(rank) for rank in self.ranks)


class Rank(OneProcess):
    def __init__(self, bucket_bytes=200, overlap=True):
        self.overlap = overlap
        self.ranks = [roundel.rank()]
        self.size = roundel.size()
        self.bucket_bytes = bucket_bytes

    def wrap(self, optimizer, model=None, **options):
        options.setdefault("bucket_bytes", self.bucket_bytes)
        options.setdefault("overlap", self.overlap)
        return roundel.DistributedOptimizer(optimizer, model, **options)


def train(who, model, optimizer, steps=4, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        who.mean(functools.partial(loss_of, model, step)).backward()
        optimizer.step()
    return snapshot(model, optimizer)


def assert_same_bits(results):
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)


def equals_one_process(job, loop, *, bucket_bytes=200, tolerance=1e-9, overlap=True):
    """Run `loop(who)` on the ranks and in one process, and compare what it returns."""
    results = job.run(lambda: loop(Rank(bucket_bytes, overlap)))
    assert_same_bits(results)
    expected = loop(OneProcess(job.size))
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
    return results[0]


@contextlib.contextmanager
def submitted():
    """The names of the operations that this rank starts."""
    engine, names = roundel.global_process_set._engine, []
    submit = engine.submit

    def record(request, **options):
        names.append(request.name)
        submit(request, **options)

    engine.submit = record
    try:
        yield names
    finally:
        del engine.submit


def check_gradients_that_change_their_layout(device):
    """On a rank: a bucket that has travelled as usual then meets other gradients, on one rank."""
    model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Conv2d(5, 3, 2))
    model.to(device, memory_format=torch.channels_last)
    optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), model)
    rank, size = roundel.rank(), roundel.size()
    values = [torch.arange(p.numel(), device=device).view(p.shape) for p in model.parameters()]
    for change in [
        torch.clone,
        torch.Tensor.contiguous,
        torch.clone,
        lambda grad: torch._neg_view(-grad).detach(),
        lambda grad: grad.transpose(0, -1).contiguous().transpose(0, -1).detach(),
        lambda grad: torch.stack([grad, grad], -1)[..., 0].detach(),
        torch.clone,
    ]:
        optimizer.zero_grad()
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(value * (1 + rank))
            if rank == 0:
                parameter.grad = change(parameter.grad)
        optimizer.step()
        for parameter, value in zip(model.parameters(), values, strict=True):
            torch.testing.assert_close(parameter.grad, value * (1 + size) / 2)
