"""Data sets for the loader's tests, and ways to record its passes."""

import itertools
import random
from collections import namedtuple

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import IterableDataset, get_worker_info

import roundel

Pair = namedtuple("Pair", "x name")


def forked(workers, persistent=False):
    """Options for workers that start quickly. The tests' ranks would use a fork server."""
    options = {"multiprocessing_context": "fork", "persistent_workers": persistent}
    return {"num_workers": workers, **options} if workers else {}


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Augmented:
    """Sample i is (i, noise from all three global generators). `reads` lists what was asked for."""

    def __init__(self, length):
        self.length, self.reads = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return index, noise()


class Stream(IterableDataset):
    """Gives (number, noise) for each of `numbers`, which its workers divide."""

    def __init__(self, numbers):
        self.numbers, self.reads = numbers, 0

    def own(self):
        worker = get_worker_info()
        return self.numbers[worker.id :: worker.num_workers] if worker else self.numbers

    def __iter__(self):
        for number in self.own():
            self.reads += 1
            yield number, noise()


class Counting(Stream):
    """Its state is a position that it resets at its end, and its own count of the passes."""

    position = passes = 0

    def __iter__(self):
        while self.position < len(self.own()):
            self.position += 1
            self.reads += 1
            yield self.own()[self.position - 1], noise() + 10 * self.passes
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Restarting(Stream):
    """Its state stays at the end after a pass, and a loaded one applies to the next pass alone."""

    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for number in self.own()[self.position :]:
            self.position += 1
            self.reads += 1
            yield number, noise()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


def record(loader, epochs=1, states=None):
    """(epoch, weight, samples) of each step, of a loader whose `collate_fn` is `list`.

    `states` gets (steps so far, state) after each step and after each epoch.
    """
    steps, states = [], [] if states is None else states
    for epoch in loader.epochs(epochs):
        for batch in loader:
            steps.append((epoch, loader.weight, batch))
            states.append((len(steps), loader.state_dict()))
        states.append((len(steps), loader.state_dict()))
    return steps


def global_batches(records):
    """The real samples of each step, from every rank's `record`."""
    return [
        [sample for _, weight, batch in step if weight for sample in batch]
        for step in zip(*records, strict=True)
    ]


def numbers_in(batches):
    return [number for number, _ in itertools.chain.from_iterable(batches)]


def check_resuming(make, epochs=2, every=1):
    """A new loader that loads any of the states must give the rest of the unbroken run."""
    whole = record(make(), epochs, states := [])
    for done, state in states[::every]:
        torch.manual_seed(done)  # The loader must not depend on it.
        (loader := make()).load_state_dict(state)
        assert record(loader, epochs) == whole[done:], state
    return whole


def check_moving(device):
    def collate(samples):
        x = torch.tensor(samples)
        return {"pairs": [Pair(x, "kept")], "packed": pack_sequence([x])}

    pin = torch.device(device).type == "cuda"
    loader = roundel.DataLoader(
        range(6), 3, collate_fn=collate, device=device, pin_memory=pin, **forked(1)
    )
    for batch in loader:
        assert batch["pairs"][0].x.device == batch["packed"].data.device == torch.device(device)
        assert batch["pairs"][0].name == "kept" and batch["packed"].batch_sizes.is_cpu
    return batch["pairs"][0].x
