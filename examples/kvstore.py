"""Train with a KVStore: one process for each host, and several devices in each process.

    roundel run -np 2 python examples/kvstore.py --devices cpu cpu
    roundel run -H a:1,b:1 python examples/kvstore.py          # All the GPUs of each host.

The data is the UCI "Optical Recognition of Handwritten Digits" set (Alpaydin and Kaynak, 1998).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import roundel

BATCH = 16  # For each device.


def main():
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", default=gpus or ["cpu", "cpu"])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument(
        "--store",
        choices=["dist_sync_device", "device"],
        default="dist_sync_device",
        help="'device' sums within a host, and a DistributedOptimizer averages over the hosts",
    )
    args = parser.parse_args()

    roundel.init()
    rank, size, devices = roundel.rank(), roundel.size(), args.devices
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    test, train = torch.randperm(len(labels), generator=seeded(0)).tensor_split([360])

    torch.manual_seed(rank)  # The store gives every replica rank 0's weights all the same.
    replicas = [nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)) for _ in devices]
    replicas = [replica.to(device) for replica, device in zip(replicas, devices, strict=True)]
    keys = [name for name, _ in replicas[0].named_parameters()]
    weights = [[replica.get_parameter(key) for replica in replicas] for key in keys]

    store = roundel.kvstore.create(args.store, tree=True)
    store.init(keys, [copies[0] for copies in weights])
    optimizer = torch.optim.SGD(store.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    if args.store == "device":
        optimizer = roundel.DistributedOptimizer(optimizer)
    # A push sums over devices and workers. A 'device' store has one worker.
    store.set_optimizer(optimizer, rescale_grad=1 / (BATCH * len(devices) * store.num_workers))
    store.pull(keys, weights)

    for epoch in range(args.epochs):
        order = train[torch.randperm(len(train), generator=seeded(epoch))]
        whole = len(order) - len(order) % (size * len(devices) * BATCH)
        for batch in order[:whole].view(-1, size, len(devices), BATCH):
            for replica, device, own in zip(replicas, devices, batch[rank], strict=True):
                replica.zero_grad()
                logits = replica(images[own].to(device))
                nn.functional.cross_entropy(
                    logits, labels[own].to(device), reduction="sum"
                ).backward()
            store.pushpull(
                keys, [[weight.grad for weight in copies] for copies in weights], weights
            )

    if rank == 0:
        guesses = replicas[0](images[test].to(devices[0])).argmax(1).cpu()
        print(f"test accuracy: {(guesses == labels[test]).float().mean():.2f}")


def seeded(seed):
    return torch.Generator().manual_seed(seed)


if __name__ == "__main__":
    main()
