"""Train a small convolutional network on scikit-learn's handwritten digits.

    roundel run -np 2 python examples/digits.py

The data is the UCI "Optical Recognition of Handwritten Digits" set (Alpaydin and Kaynak, 1998).
"""

import argparse

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn

import roundel


def load():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    test, train = order[:360], order[360:]
    return (images[train], labels[train]), (images[test], labels[test])


def build():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch", type=int, default=64, help="over all ranks together")
    args = parser.parse_args()

    roundel.init()
    rank, size, device = roundel.rank(), roundel.size(), roundel.device()
    torch.manual_seed(rank)
    (images, labels), (test_images, test_labels) = load()

    model = build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    optimizer = roundel.DistributedOptimizer(optimizer, model)  # Copies rank 0's weights.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    share = max(args.batch // size, 1)
    for epoch in track(range(args.epochs), f"Training on {size} ranks", disable=rank != 0):
        # Every rank shuffles alike, and takes its own part of each batch.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        for batch in order[: len(order) - len(order) % (share * size)].view(-1, size, share):
            optimizer.zero_grad()
            logits = model(images[batch[rank]].to(device))
            nn.functional.cross_entropy(logits, labels[batch[rank]].to(device)).backward()
            optimizer.step()
        schedule.step()

    with torch.no_grad():
        guesses = model(test_images[rank::size].to(device)).argmax(1).cpu()
    correct = roundel.allreduce((guesses == test_labels[rank::size]).sum(), op=roundel.Sum)
    if rank == 0:
        print(f"test accuracy: {correct / len(test_labels):.2f}")


if __name__ == "__main__":
    main()
