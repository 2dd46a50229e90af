"""`roundel bench classifier`: the sharded classifier's time and memory, beside the dense loss."""

import argparse
import functools
import gc
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from roundel._bench import harness, report, timing
from roundel._collectives.verbs import reducing
from roundel._job import lifecycle
from roundel.nn import ShardedClassifier

Step = Callable[[], object]
Row = dict[str, Any]
# Steps in a turn. A GPU that has rested runs above its sustained clock for a while, so without the
# untimed ones a contender would gain from following a light one.
_SETTLING, _TIMED = 4, 6


def register(benchmarks: Any) -> None:
    about = "time and memory of ShardedClassifier's loss and gradients, on one GPU or on CPU ranks"
    parser = benchmarks.add_parser("classifier", help=about, description=about)
    harness.add_ranks_option(parser)
    for name, text in [
        ("batch", "rows over all ranks (default 4096 on a GPU, 256 on CPUs)"),
        ("classes", "(default 1000000 on a GPU, 100000 on CPUs)"),
        ("width", "features in a row (default 512)"),
        ("turns", "of each (default 9 on a GPU, 3 on CPUs)"),
    ]:
        parser.add_argument(f"--{name}", type=harness.positive, metavar="N", help=text)
    parser.add_argument("--cpu", action="store_true", help="use 1 to N CPU ranks, not the GPU")
    parser.add_argument(
        "--largest", action="store_true", help="also find the most classes that train on the GPU"
    )
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available() and not arguments.cpu
    if arguments.largest and not on_gpu:
        raise SystemExit("--largest needs a GPU.")
    given = arguments.batch, arguments.classes, arguments.width, arguments.turns
    defaults = (4096, 1_000_000, 512, 9) if on_gpu else (256, 100_000, 512, 3)
    batch, classes, width, turns = (a or b for a, b in zip(given, defaults, strict=True))
    if on_gpu:
        lifecycle.init()
        results = measure_gpu(batch, classes, width, turns)
        if arguments.largest:
            for row in results[:3]:
                row["largest"] = largest(row["name"], batch, classes, width)
        place, memory = f"bfloat16 on {torch.cuda.get_device_name()}", "extra memory"
    else:
        results = []
        most = arguments.num_proc
        for ranks in sorted({most, *(1 << n for n in range(most.bit_length()))}):
            for name in ("Roundel", "dense"):  # New processes have a peak of their own.
                work = functools.partial(measure_cpu, name, batch, classes, width, turns)
                results.append(harness.run_on_ranks(work, ranks))
        place, memory = "float32 on CPUs", "peak of a rank"
    columns = ["", "time", memory, "most classes"][: 3 + arguments.largest]
    rows = [
        [
            row["name"],
            report.duration(row["seconds"]),
            f"{row['bytes'] / 2**20:,.0f} MiB",
            f"{row['largest']:,}" if "largest" in row else "-",
        ][: len(columns)]
        for row in results
    ]
    title = f"loss and gradients of {batch:,} x {classes:,} x {width}, {place}"
    report.show(arguments, title, columns, rows, results)
    return 0


def _dense(features: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(features, weight).float(), labels)


def _batch(rows: int, classes: int, weight: Tensor) -> tuple[Tensor, Tensor]:
    features = weight.new_empty(rows, weight.shape[1]).normal_().requires_grad_()
    return features, torch.randint(classes, (rows,), device=weight.device)


def _head(weight: torch.nn.Parameter, **options: Any) -> ShardedClassifier:
    head = ShardedClassifier(weight.shape[1], len(weight), device="meta", **options)
    head.weight = weight
    return head


def _weight(classes: int, width: int, **options: Any) -> torch.nn.Parameter:
    bound = width**-0.5
    return torch.nn.Parameter(torch.empty(classes, width, **options).uniform_(-bound, bound))


def measure_gpu(batch: int, classes: int, width: int, turns: int) -> list[Row]:
    """Extra memory is the peak above weight and batch, so it counts the weight's gradient."""
    weight = _weight(classes, width, device="cuda", dtype=torch.bfloat16)
    features, labels = _batch(batch, classes, weight)
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "Roundel": _head(weight),
        "torch.compile": functools.partial(torch.compile(_dense), weight=weight),
        "eager": functools.partial(_dense, weight=weight),
        "Roundel, CosFace": _head(weight, cosface=0.35),
        "Roundel, ArcFace": _head(weight, arcface=0.5),
        "Roundel, smoothing": _head(weight, label_smoothing=0.1),
        "Roundel, 10% sampled": _head(weight, sample_rate=0.1),
    }

    def turn(name: str, repeats: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            torch.autograd.grad(losses[name](features, labels), (features, weight))
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / repeats

    peaks, names = {}, list(losses)
    for name in names:
        turn(name, 1)
        torch.cuda.reset_peak_memory_stats()
        turn(name, 1)
        peaks[name] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(turns):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            turn(name, _SETTLING)
            times[name].append(turn(name, _TIMED))
    return [{"name": n, "seconds": statistics.median(times[n]), "bytes": peaks[n]} for n in names]


def largest(name: str, batch: int, classes: int, width: int) -> int:
    """The most classes, within 2%, on which SGD with momentum takes two steps in bfloat16."""
    dense = torch.compile(_dense) if name == "torch.compile" else _dense

    def train(count: int) -> None:
        weight = _weight(count, width, device="cuda", dtype=torch.bfloat16)
        loss = _head(weight) if name == "Roundel" else functools.partial(dense, weight=weight)
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            loss(*_batch(batch, count, weight)).backward()
            optimizer.step()

    fits, fails = classes, torch.cuda.mem_get_info()[1] // (3 * 2 * width)
    while fails > 1.02 * fits:
        count = round((fits * fails) ** 0.5) // 64 * 64
        torch.compiler.reset()  # After a few sizes it would give up, and run the eager loss.
        gc.collect()
        torch.cuda.empty_cache()
        try:
            train(count)
            fits = count
        except torch.OutOfMemoryError:
            fails = count
    return fits


def measure_cpu(name: str, batch: int, classes: int, width: int, turns: int) -> Row:
    """The peak counts the weight too. The dense layer, being replicated, averages its gradient."""
    size = lifecycle.size()

    def build(count: int) -> Step:
        head = ShardedClassifier(width, count) if name == "Roundel" else None
        weight = _weight(count, width) if head is None else head.weight
        features, labels = _batch(max(batch // size, 1), count, weight)

        def step() -> None:
            loss = _dense(features, labels, weight) if head is None else head(features, labels)
            gradient = torch.autograd.grad(loss, (features, weight))[1]
            if head is None and size > 1:
                reducing.allreduce_(gradient)

        return step

    torch.set_num_threads(1)
    build(100)()  # Loads the libraries, which are no part of the head.
    before = psutil.Process().memory_info().rss
    seconds = timing.interleave({name: build(classes)}, turns=turns)[name]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    peak = int(reducing.allreduce(torch.tensor(peak), op="max"))
    return {"name": f"{name} on {size}", "seconds": seconds, "bytes": peak}
