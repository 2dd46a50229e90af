"""A small classification problem, for the client scripts and their one-process reference."""

import torch
from torch.utils.data import TensorDataset

RANKS, BATCH, EPOCHS = 2, 6, 2  # BATCH counts the samples of all ranks.


def dataset():
    x = torch.randn(24, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :3].argmax(1))


def network(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)
    return torch.nn.Sequential(*layers).double()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=0.01)
