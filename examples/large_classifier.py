"""Tell many identities apart, with a last layer that no rank holds whole.

    roundel run -np 2 python examples/large_classifier.py
    roundel run -np 8 python examples/large_classifier.py --classes 1000000 --steps 50000

The data is synthetic: each identity is a random point, seen through noise. With --checkpoint, a
later run goes on from where this one ended, on any number of ranks.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import roundel
from roundel import checkpoint

INPUTS, WIDTH = 32, 64


def sightings(labels, generator):
    """An identity's point is a function of its number, so the data takes no memory."""
    frequencies = torch.arange(2, INPUTS + 2, dtype=torch.float64).log() * 1000
    points = (labels[:, None] * frequencies).sin().float()
    return points + 0.1 * torch.randn(points.shape, generator=generator)


class Model(nn.Module):
    def __init__(self, classes, sample_rate):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(INPUTS, 128), nn.GELU(), nn.Linear(128, WIDTH))
        self.head = roundel.nn.ShardedClassifier(
            WIDTH, classes, cosface=0.2, scale=16, sample_rate=sample_rate
        )

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)  # The loss of all ranks' batches.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=512, help="over all ranks together")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--sample-rate", type=float, default=1.0, help="of the negative classes")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    args = parser.parse_args()

    roundel.init()
    rank, size, device = roundel.rank(), roundel.size(), roundel.device()
    say = print if rank == 0 else lambda *_: None
    torch.manual_seed(0)
    with device:
        model = Model(args.classes, args.sample_rate)
    groups = [
        {"params": model.backbone.parameters()},
        {"params": model.head.parameters(), "lr": 0.05},
    ]
    optimizer = roundel.DistributedOptimizer(torch.optim.Adam(groups, lr=1e-4), model)
    say(f"Each of {size} ranks holds up to {len(model.head.shard):,} of {args.classes:,} classes")

    done = 0
    if args.checkpoint and args.checkpoint.exists():
        done = checkpoint.load(args.checkpoint, model, optimizer)["steps"]
        say(f"Resumed at step {done}")

    def own_batch(seed, count):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randint(args.classes, (count,), generator=generator)
        return sightings(labels, generator)[rank::size].to(device), labels[rank::size]

    for step in range(done + 1, args.steps + 1):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(*own_batch(step, args.batch))
        loss.backward()
        roundel.nn.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        if step % 50 == 0:
            say(f"step {step}: loss {loss.item():.3f}")
    if args.checkpoint:
        checkpoint.save(args.checkpoint, model, optimizer, extra={"steps": max(done, args.steps)})

    inputs, labels = own_batch(0, 1000)
    with torch.no_grad():
        hits = model.head.topk(model.backbone(inputs), 5).indices.cpu() == labels[:, None]
    top1, top5 = roundel.allreduce(torch.stack([hits[:, 0].sum(), hits.sum()]), op=roundel.Sum)
    say(f"top-1 {top1 / 1000:.1%}, top-5 {top5 / 1000:.1%}")


if __name__ == "__main__":
    main()
