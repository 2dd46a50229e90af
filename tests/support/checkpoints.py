"""A training run that draws from every random number generator, and checks for any device."""

import random
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import nn

import roundel
from roundel import checkpoint


def new_run(seed=0, device="cpu", wrap=True, **options):
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.3), nn.Linear(7, 3)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if wrap and roundel.is_initialized():
        roundel.DistributedOptimizer(optimizer, model, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    seed = 100 * seed + (roundel.rank() if roundel.is_initialized() else 0)
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    return SimpleNamespace(model=model, optimizer=optimizer, schedule=schedule, device=device)


def saver_for(folder, run, **options):
    return checkpoint.Checkpointer(
        folder, run.model, run.optimizer, schedule=run.schedule, **options
    )


def backward(run):
    inputs = torch.randn(4, 5) + np.random.normal() + random.gauss(0, 1)
    run.model(inputs.to(run.device)).square().mean().backward()


def take_step(run):
    run.optimizer.zero_grad()
    backward(run)
    run.optimizer.step()
    run.schedule.step()


def train(run, saver, until, before_step=lambda step: None):
    while saver.steps < until:
        take_step(run)
        before_step(saver.steps + 1)
        saver.step()
    return values(run)


def values(run):
    """The weights, buffers and optimizer state, as plain numbers."""
    states = run.optimizer.state_dict()["state"].values()
    tensors = [*run.model.state_dict().values(), *(x for s in states for x in s.values())]
    return [tensor.tolist() for tensor in tensors]


@contextmanager
def slow_disk():
    """Nothing gets to disk until the block ends."""
    go, real = threading.Event(), Path.open

    def held(path, *args, **kwargs):
        if path.suffix == ".safetensors":
            go.wait()
        return real(path, *args, **kwargs)

    with mock.patch.object(Path, "open", held):
        try:
            yield
        finally:
            go.set()


@contextmanager
def check_a_background_save_has_the_values_of_its_call(folder, device):
    run = new_run(device=device, buffers="broadcast")
    large = nn.Parameter(torch.randn(1001 if device == "cpu" else 50_000_001, device=device))
    run.model[0].register_parameter("large", large)
    run.optimizer.add_param_group({"params": [large]})
    run.schedule = SimpleNamespace(step=lambda: None)
    large.register_hook(lambda gradient: gradient + 1)
    run.model.register_forward_hook(lambda _, __, output: output + 0 * large[0])
    for _ in range(2):  # The second save uses the first one's memory.
        take_step(run)
        tensors = [*run.model.state_dict().values(), run.optimizer.state[large]["exp_avg"]]
        expected, counter = [x.clone() for x in tensors], torch.zeros(3, device=device)
        with slow_disk():
            handle = checkpoint.save(folder, run.model, run.optimizer, extra=counter, wait=False)
            counter += 1
            take_step(run)
            take_step(run)
            assert not handle.done()
        handle.wait()
        assert handle.done() and not torch.equal(large, expected[2])
        assert not checkpoint.load(folder, run.model, run.optimizer).any()
        tensors = [*run.model.state_dict().values(), run.optimizer.state[large]["exp_avg"]]
        assert all(map(torch.equal, tensors, expected))


def check_a_resumed_run_is_the_unbroken_one(folder, device):
    run = new_run(device=device)
    with saver_for(folder, run, every_steps=2, keep=2) as saver:
        assert not saver.resume()
        expected = train(run, saver, 7)
    assert sorted(path.name for path in folder.iterdir()) == ["step-00000004", "step-00000006"]
    run = new_run(seed=1, device=device)
    with saver_for(folder, run) as saver:
        assert saver.resume() and saver.steps == 6
        assert train(run, saver, 7) == expected
    return expected
