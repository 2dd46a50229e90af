"""Small modules, and a check of their training, for tests of several devices in one process."""

import torch
from torch import nn

from tests.support.batch_norm import close, randomized
from tests.support.fake_gpus import on_host


class Call(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused = (nn.Linear(3, 3) for _ in range(3))
        self.tied.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(2.0))
        randomized(self)

    def forward(self, x, *, negate=False):
        assert next(self.parameters()).device == x.device
        y = self.tied(self.first(x.mul_(self.scale)).tanh())
        return -y if negate else y


def check_training(model, reference, x, **kwargs):
    actual, expected = model(x.clone(), **kwargs), reference(x.clone(), **kwargs)
    close(on_host(actual), expected, 1e-5)
    actual.sin().sum().backward()
    expected.sin().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            close(on_host(ours.grad), theirs.grad, 1e-4)


def two_branches():
    def forward(self, x):
        x = self.linear(x)
        return self.left(x) + self.right(x.cos()).tanh() + 0 * self.last(x).detach()

    norms = {name: nn.BatchNorm1d(3) for name in ("left", "right", "last")}
    return randomized(Call(forward, linear=nn.Linear(3, 3), **norms)).double()


def chain(length=3):
    return randomized(nn.Sequential(*(nn.Linear(3, 3) for _ in range(length))))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.stem = nn.Sequential(chain(2), nn.Tanh(), chain(1))
        self.blocks = nn.ModuleList([chain(2), nn.Linear(3, 3)])
        randomized(self)

    def forward(self, x):
        x = self.stem(input=x) * self.gain
        for block in self.blocks:
            x = x + block(x).tanh()
        return x
