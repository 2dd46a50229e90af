"""Runs that release 0.2.0 saved go on as if they had never stopped.

Each folder in `release-0.2.0` is what `train(kind, folder, 6)` left on two hosts of one rank. Never
write them again.
"""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import roundel

RELEASE = Path(__file__).with_name("release-0.2.0")


def train(kind, folder, steps):
    """It stops within an epoch, with residuals, and for DiLoCo with a fragment in flight."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    optimizer, int8 = torch.optim.AdamW(model.parameters(), 0.05), roundel.Compression.int8
    if kind == "diloco":
        roundel.DiLoCo(optimizer, model, every=2, delay=1, compression=int8)
    else:
        roundel.DistributedOptimizer(optimizer, model, shard="gradients", compression=int8)
    loader = roundel.DataLoader(torch.rand(13, 3).double(), global_batch_size=4, shuffle=True)
    objects = {"loader": loader, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)}
    torch.manual_seed(roundel.rank())
    with roundel.checkpoint.Checkpointer(folder, model, optimizer, **objects) as saver:
        saver.resume()
        first = saver.steps
        for _ in loader.epochs(9):
            for x in loader:
                optimizer.zero_grad()
                ((model(x) - torch.rand(len(x), 1)).square().mean() * loader.weight).backward()
                optimizer.step()
                objects["schedule"].step()
                saver.step()
                if saver.steps == steps:
                    saver.save()
                    return first, model.state_dict()


@pytest.mark.parametrize("kind", ["sharded", "diloco"])
def test_a_saved_run_ends_as_an_unbroken_one(ranks, tmp_path, kind):
    job = ranks("ab")
    resumed = job.run(train, kind, shutil.copytree(RELEASE / kind, tmp_path / "saved"), 11)
    unbroken = job.run(train, kind, tmp_path / "new", 11)
    for (first, weights), (_, expected) in zip(resumed, unbroken, strict=True):
        assert first == 6
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
