"""`roundel bench classifier`: the sharded classifier's time and memory, beside the dense loss."""

import argparse
import functools
import gc
import resource
from collections.abc import Callable
from typing import Any

import psutil
import torch

from roundel._bench import harness, losses, report, timing
from roundel._bench.losses import Row, new_batch, new_head, new_weight
from roundel._collectives.verbs import reducing
from roundel._job import lifecycle
from roundel.nn import ShardedClassifier

Step = Callable[[], object]
# Tokens, words and width of the heads of GPT-2, Gemma 2 2B and Llama 3 8B.
_LANGUAGE = [(16_384, 50_304, 768), (8192, 256_000, 2304), (16_384, 128_256, 4096)]
_LANGUAGE_ON_CPU = [(1024, 50_304, 768)]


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
        "--language",
        action="store_true",
        help="use the shapes of three language models' heads, in one process, with more peers",
    )
    parser.add_argument(
        "--largest", action="store_true", help="also find the most classes that train on the GPU"
    )
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available() and not arguments.cpu
    if arguments.largest and (arguments.language or not on_gpu):
        raise SystemExit("--largest needs a GPU, and does not go with --language.")
    defaults = [(4096, 1_000_000, 512)] if on_gpu else [(256, 100_000, 512)]
    if arguments.language:
        defaults = _LANGUAGE if on_gpu else _LANGUAGE_ON_CPU
    shapes = [
        (arguments.batch or batch, arguments.classes or classes, arguments.width or width)
        for batch, classes, width in defaults
    ]
    turns = arguments.turns or (9 if on_gpu else 3)
    if on_gpu or arguments.language:
        _run_in_one_process(arguments, list(dict.fromkeys(shapes)), turns, on_gpu)
    else:
        _run_on_ranks(arguments, shapes[0], turns)
    return 0


def _run_in_one_process(
    arguments: argparse.Namespace, shapes: list[tuple[int, int, int]], turns: int, on_gpu: bool
) -> None:
    lifecycle.init()
    results, rows = [], []
    for shape in shapes:
        found = losses.compare(shape, "cuda" if on_gpu else "cpu", turns, arguments.language)
        peer = next(row for row in found if row["name"] == "torch.compile")
        rows.append([_words(shape)])
        for row in found:
            if arguments.largest and row["name"] in ("Roundel", "torch.compile", "eager"):
                row["largest"] = largest(row["name"], *shape)
            rows.append(
                [
                    f"  {row['name']}",
                    report.duration(row["seconds"]),
                    f"{row['seconds'] / peer['seconds']:.2f}",
                    _mebibytes(row["scratch bytes"]),
                    f"{row['scratch bytes'] / max(peer['scratch bytes'], 1):.2f}",
                    " ".join(f"{error:.1e}" for error in row.get("errors", ())),
                    f"{row['largest']:,}" if "largest" in row else "",
                ]
            )
        results += found
    columns = ["", "time", "ratio", "beyond gradients", "ratio", "errors: features, weight"]
    columns += ["most classes"] * arguments.largest
    rows = [(row + [""] * len(columns))[: len(columns)] for row in rows]
    place = f"bfloat16 on {torch.cuda.get_device_name()}" if on_gpu else "float32 on the CPU"
    title = f"loss and gradients of batch x classes x width, {place}; ratios to torch.compile"
    report.show(arguments, title, columns, rows, results)


def _run_on_ranks(arguments: argparse.Namespace, shape: tuple[int, int, int], turns: int) -> None:
    results, most = [], arguments.num_proc
    for ranks in sorted({most, *(1 << n for n in range(most.bit_length()))}):
        for name in ("Roundel", "dense"):  # New processes have a peak of their own.
            work = functools.partial(measure_cpu, name, *shape, turns)
            results.append(harness.run_on_ranks(work, ranks))
    rows = [[x["name"], report.duration(x["seconds"]), _mebibytes(x["bytes"])] for x in results]
    title = f"loss and gradients of {_words(shape)}, float32 on CPUs"
    report.show(arguments, title, ["", "time", "peak of a rank"], rows, results)


def _words(shape: tuple[int, int, int]) -> str:
    return " x ".join(f"{size:,}" for size in shape)


def _mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def largest(name: str, batch: int, classes: int, width: int) -> int:
    """The most classes, within 2%, on which SGD with momentum takes two steps in bfloat16."""
    dense = torch.compile(losses.dense) if name == "torch.compile" else losses.dense

    def train(count: int) -> None:
        weight = new_weight(count, width, device="cuda", dtype=torch.bfloat16)
        loss = new_head(weight) if name == "Roundel" else functools.partial(dense, weight=weight)
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            loss(*new_batch(batch, count, weight)).backward()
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
        weight = new_weight(count, width) if head is None else head.weight
        features, labels = new_batch(max(batch // size, 1), count, weight)

        def step() -> None:
            loss = (
                losses.dense(features, labels, weight) if head is None else head(features, labels)
            )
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
