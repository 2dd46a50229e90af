"""Small tasks that really train, and the loop that the benchmarks of lossy methods share.

The text is the manual and the source of Python's standard library, so nothing is downloaded.
"""

import functools
import itertools
import math
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import roundel

CHARACTERS = 128


@functools.cache
def text():
    """The characters to train on, and those that are held out: every twentieth page."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    whole = "".join([*topics.values(), *(path.read_text("utf-8") for path in sources)])
    data = torch.frombuffer(bytearray(whole.encode("ascii", "ignore")), dtype=torch.uint8)
    pages = data[: len(data) // 4096 * 4096].view(-1, 4096)
    held_out = torch.arange(len(pages)) % 20 == 0
    return pages[~held_out].flatten(), pages[held_out].flatten()


def windows(length, rows, generator, held_out):
    data = text()[held_out]
    starts = torch.randint(len(data) - length, (rows, 1), generator=generator)
    return data[starts + torch.arange(length)].long()


def sequences(context, rows, generator, held_out):
    """Some text, and the character that follows each position."""
    both = windows(context + 1, rows, generator, held_out)
    return both[:, :-1], both[:, 1:]


def next_characters(rows, generator, held_out):
    both = windows(9, rows, generator, held_out)
    return both[:, :-1], both[:, -1]


@functools.cache
def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = torch.tensor(data.images).float()[:, None] / 16, torch.tensor(data.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return [(images[part], labels[part]) for part in (~held_out, held_out)]


def noisy_digits(rows, generator, held_out):
    """The noise keeps so few images from being learnt by heart."""
    images, labels = digits()[held_out]
    chosen = torch.randint(len(labels), (rows,), generator=generator)
    return images[chosen] + 0.5 * torch.randn(rows, 1, 8, 8, generator=generator), labels[chosen]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.before_attention(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.after_attention(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))
        nn.init.normal_(self.characters.weight, std=0.02)

    def forward(self, x):
        return self.head(self.blocks(self.characters(x) + self.positions))


def mlp():
    return nn.Sequential(
        nn.Embedding(CHARACTERS, 16),
        nn.Flatten(),
        nn.Linear(8 * 16, 256),
        nn.GELU(),
        nn.Linear(256, CHARACTERS),
    )


def convnet():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


class Task(NamedTuple):
    model: Callable
    batch: Callable  # Takes the number of rows, a generator, and whether to use held-out data.
    optimizer: Callable
    rows: int  # Of each rank's batch.
    steps: int
    hosts: int = 2


def adamw(rate):
    return functools.partial(torch.optim.AdamW, lr=rate, betas=(0.9, 0.95), fused=True)


def gpt(width, layers, context, rate, rows, steps):
    model = functools.partial(GPT, width, layers, context)
    return Task(model, functools.partial(sequences, context), adamw(rate), rows, steps)


sgd = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, fused=True)
TASKS = {
    "mlp": Task(mlp, next_characters, adamw(1e-2), rows=64, steps=1500),
    "mlp-large-batch": Task(mlp, next_characters, adamw(1e-2), rows=512, steps=600),
    "convnet": Task(convnet, noisy_digits, sgd, rows=16, steps=600, hosts=4),
    "gpt-tiny": gpt(64, 2, 32, 4e-3, rows=8, steps=900),
    "gpt-small": gpt(128, 2, 32, 3e-3, rows=16, steps=500),
    "gpt": gpt(192, 4, 128, 2e-3, rows=32, steps=1000),
}


def distributed(compression):
    """A method takes a model and its optimizer, and returns the model to call."""

    def wrap(model, optimizer):
        kind = getattr(roundel.Compression, compression)
        roundel.DistributedOptimizer(optimizer, model, compression=kind, buffers="average")
        return model

    return wrap


def diloco(compression, **options):
    def wrap(model, optimizer):
        kind = getattr(roundel.Compression, compression)
        roundel.DiLoCo(optimizer, model, compression=kind, **options)
        return model

    return wrap


def exact_and_then(steps, method):
    def wrap(model, optimizer):
        begun = itertools.count()

        def before_forward(*_):
            if next(begun) == steps:
                method(model, optimizer)

        model.register_forward_pre_hook(before_forward)
        return distributed("none")(model, optimizer)

    return wrap


METHODS = {
    "exact": distributed("none"),
    "int8": distributed("int8"),
    "int4": distributed("int4"),
    "DiLoCo, int4": diloco("int4"),
    "150 exact steps, then DiLoCo": exact_and_then(150, diloco("int4")),
}


class Run(NamedTuple):
    held_out_loss: float  # At the end.
    losses: list[float]  # Of each step's batches, which the model has hardly ever seen before.
    seconds: list[float]  # At the end of each step, on the slowest rank.
    traffic: float  # What `meter` counted for each step, over the bytes of the float32 weights.


def loss_on(model, batch, device):
    inputs, targets = (tensor.to(device) for tensor in batch)
    return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def train(task, method, seed, device="cpu", meter=int):
    """On every rank: one run. All methods get the same weights and batches for the same seed."""
    torch.manual_seed(seed)
    model = task.model().to(device)
    optimizer = task.optimizer(model.parameters())
    wrapped = method(model, optimizer)

    def warm_up_and_decay(step):
        return min(20 * (step + 1) / task.steps, (1 + math.cos(math.pi * step / task.steps)) / 2)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)
    generator = torch.Generator().manual_seed(1000 * seed + roundel.rank())
    batches = [task.batch(task.rows, generator, False) for _ in range(task.steps)]
    losses, seconds = [], []
    roundel.barrier()
    began, before = time.perf_counter(), meter()
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_on(wrapped, batch, device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
        seconds.append(time.perf_counter() - began)
    traffic = (meter() - before) / task.steps / sum(p.nbytes for p in model.parameters())
    if hasattr(optimizer, "average_replicas"):
        optimizer.average_replicas()
    generator.manual_seed(2**32 - 1 - roundel.rank())
    with torch.no_grad():
        batches = (task.batch(8 * task.rows, generator, True) for _ in range(16))
        held_out = torch.stack([loss_on(model.eval(), batch, device) for batch in batches]).mean()
    return Run(
        roundel.allreduce(held_out.cpu()).item(),
        roundel.allreduce(torch.stack(losses).cpu()).tolist(),
        roundel.allreduce(torch.tensor(seconds), op=roundel.Max).tolist(),
        traffic,
    )
