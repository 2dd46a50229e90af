"""A training loop whose steps take as long as a test says."""

import time

import torch
from torch import nn

import roundel
from tests.support.logs import logged


def network(pause, device="cpu"):
    """Its backward pass calls `pause("backward")` between the gradients of its two layers."""

    def pause_in_backward(module, inputs, output):
        output.register_hook(lambda _: pause("backward") and None)

    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)).to(device)
    model[0].register_forward_hook(pause_in_backward)
    return model


def train(model, optimizer, steps, pause):
    """Calls `pause` before and after each backward pass. Returns what Roundel has logged."""
    inputs = torch.full([7, 3], roundel.rank() / 9, device=next(model.parameters()).device)
    with logged() as messages:
        for _ in range(steps):
            optimizer.zero_grad()
            pause("before")
            model(inputs).square().mean().backward()
            pause("after")
            optimizer.step()
        time.sleep(0.4)  # For the last summaries to arrive.
    return messages


def train_wrapped(steps, pause, device="cpu"):
    model = network(pause, device)
    optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    return train(model, optimizer, steps, pause)
