"""The loss of a large last layer in one process, by Roundel and by its peers."""

import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from roundel._bench import memory
from roundel.nn import ShardedClassifier

Loss = Callable[[Tensor, Tensor], Tensor]  # From features and labels.
Row = dict[str, Any]
# Steps in a turn. A GPU that has rested runs above its sustained clock for a while, so without the
# untimed ones a contender would gain from following a light one.
_SETTLING, _TIMED = 4, 6


def dense(features: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(features, weight).float(), labels)


def new_batch(rows: int, classes: int, weight: Tensor) -> tuple[Tensor, Tensor]:
    features = weight.new_empty(rows, weight.shape[1]).normal_().requires_grad_()
    return features, torch.randint(classes, (rows,), device=weight.device)


def new_head(weight: nn.Parameter, **options: Any) -> ShardedClassifier:
    head = ShardedClassifier(weight.shape[1], len(weight), device="meta", **options)
    head.weight = weight
    return head


def new_weight(classes: int, width: int, **options: Any) -> nn.Parameter:
    bound = width**-0.5
    return nn.Parameter(torch.empty(classes, width, **options).uniform_(-bound, bound))


def _chunking_peers(weight: Tensor) -> dict[str, Loss]:
    """Those that are installed. Liger needs a GPU, and PyTorch's own loss needs PyTorch 2.13."""
    peers: dict[str, Loss] = {}
    if weight.is_cuda and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers")
        peers["Liger"] = functools.partial(liger.LigerFusedLinearCrossEntropyLoss(), weight)
    if hasattr(nn, "LinearCrossEntropyOptions"):
        chunked = functools.partial(
            functional.linear_cross_entropy, options=nn.LinearCrossEntropyOptions()
        )
        peers["PyTorch, chunked"] = lambda features, labels: chunked(features, weight, labels)
    return peers


def compare(shape: tuple[int, int, int], device: str, turns: int, language: bool) -> list[Row]:
    """Time, memory and errors of the loss and both gradients, for (batch, classes, width).

    "bytes" is the peak above weight and batch, and "scratch bytes" is that without the gradients.
    """
    batch, classes, width = shape
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    weight = new_weight(classes, width, device=device, dtype=dtype)
    features, labels = new_batch(batch, classes, weight)
    head, on_host = new_head(weight), labels.cpu()
    losses: dict[str, Loss] = {
        "Roundel": head,
        "torch.compile": functools.partial(torch.compile(dense, dynamic=False), weight=weight),
        "Roundel, 3 products": new_head(weight, recompute=False),
        "Roundel, 4 products": new_head(weight, recompute=True),
    }
    if weight.is_cuda:
        losses["Roundel, labels on the CPU"] = lambda features, _: head(features, on_host)
    losses |= (
        _chunking_peers(weight) if language else {"eager": functools.partial(dense, weight=weight)}
    )
    plain = list(losses)  # These all compute the same loss.
    if not language:
        losses["Roundel, CosFace"] = new_head(weight, cosface=0.35)
        losses["Roundel, ArcFace"] = new_head(weight, arcface=0.5)
        losses["Roundel, smoothing"] = new_head(weight, label_smoothing=0.1)
        losses["Roundel, 10% sampled"] = new_head(weight, sample_rate=0.1)

    def step(name: str) -> tuple[Tensor, ...]:
        return torch.autograd.grad(losses[name](features, labels), (features, weight))

    rows: dict[str, Row] = {name: {"name": name, "shape": shape} for name in losses}
    exact = _exact_gradients(features, labels, weight)
    for name, row in rows.items():
        found = step(name)
        if name in plain:
            row["errors"] = [
                ((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)
            ]
        row["bytes"] = memory.peak_and_kept(functools.partial(step, name), weight.device)[0]
        row["scratch bytes"] = max(row["bytes"] - features.nbytes - weight.nbytes, 0)
    for name, seconds in _take_turns(step, list(losses), turns, weight.is_cuda).items():
        rows[name]["seconds"] = statistics.median(seconds)
    return list(rows.values())


def _exact_gradients(features: Tensor, labels: Tensor, weight: Tensor) -> list[Any]:
    """In float64, a few rows at a time."""
    features, weight = (x.detach().double().requires_grad_() for x in (features, weight))
    for rows, wanted in zip(features.split(512), labels.split(512), strict=True):
        loss = functional.cross_entropy(rows @ weight.T, wanted, reduction="sum")
        (loss / len(labels)).backward()
    return [features.grad, weight.grad]


def _take_turns(
    step: Callable[[str], object], names: list[str], turns: int, on_gpu: bool
) -> dict[str, list[float]]:
    def turn(name: str, repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            step(name)
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / repeats

    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(turns):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            if on_gpu:
                turn(name, _SETTLING)
            times[name].append(turn(name, _TIMED if on_gpu else 1))
    return times
