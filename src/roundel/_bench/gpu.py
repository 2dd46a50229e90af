"""`roundel bench gpu`: the packing kernel, a training step and an allreduce, beside their peers."""

import argparse
import functools
import importlib.util
import operator
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from roundel._bench import harness, report, timing
from roundel._collectives.verbs.reducing import allreduce_
from roundel._job import lifecycle
from roundel._kernels.flags import Flags
from roundel._kernels.packers import fused_packer
from roundel._kernels.packing import PaddedList
from roundel._kernels.reduction import Reduction
from roundel._training import DistributedOptimizer

# In a row, so that the host can run ahead of the GPU as it does in training; but few, so that a
# host whose speed drifts is much the same for all contenders of a turn.
_STEPS = 2


def register(benchmarks: Any) -> None:
    about = "time ResNet-50's gradients and steps, and an allreduce, on the first GPU"
    parser = benchmarks.add_parser("gpu", help=about, description=about)
    harness.add_ranks_option(parser)
    parser.add_argument(
        "--batch", type=harness.positive, default=32, help="images for each rank (default 32)"
    )
    parser.add_argument("--turns", type=harness.positive, default=9, help="of each (default 9)")
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU. `roundel doctor` says what is here.")
    if not importlib.util.find_spec("torchvision"):
        raise SystemExit("This benchmark needs ResNet-50: pip install torchvision")
    batch, turns, ranks = arguments.batch, arguments.turns, arguments.num_proc
    results = harness.run_on_ranks(functools.partial(measure_alone, batch, turns), 1)
    results |= harness.run_on_ranks(functools.partial(measure_sharing, batch, turns), ranks)
    step, added = results["step"], results["added"]

    def row(what: str, seconds: dict[str, float], peer: str) -> list[str]:
        ours, theirs = seconds["Roundel"], seconds[peer]
        return [what, report.duration(ours), peer, report.duration(theirs), f"{ours / theirs:.3f}"]

    rows = [
        row("pack gradients to float16, GPU time", results["pack"], "one flat cast"),
        row(f"added to a step of {report.duration(step['plain'])}, one rank", added, "DDP"),
        row(f"64 MB allreduce, {ranks} ranks", results["allreduce"], "Gloo"),
        row(f"step, {ranks} ranks", results["shared step"], "DDP over Gloo"),
    ]
    title = f"ResNet-50, bfloat16, batch {batch}, on one {results['gpu']}"
    report.show(arguments, title, ["", "Roundel", "peer", "its time", "ratio"], rows, results)
    return 0


def _resnet() -> nn.Module:
    model = importlib.import_module("torchvision.models").resnet50()
    moved: nn.Module = model.to("cuda", memory_format=torch.channels_last)
    return moved


def _trainer(kind: str, batch: int) -> Callable[[], None]:
    model = _resnet()
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if kind == "Roundel":
        optimizer = DistributedOptimizer(optimizer, model)
    elif kind != "plain":
        model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
    images = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device="cuda")

    def train() -> None:
        for _ in range(_STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()

    return train


def _time_steps(kinds: list[str], batch: int, turns: int) -> dict[str, list[float]]:
    times = timing.take_turns({kind: _trainer(kind, batch) for kind in kinds}, turns=turns)
    return {kind: [seconds / _STEPS for seconds in values] for kind, values in times.items()}


def _gpu_seconds(call: Callable[[], object], repeats: int = 20) -> float:
    torch.cuda._sleep(20_000_000)  # All launches are queued by the time that the first starts.
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    for _ in range(repeats):
        call()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000 / repeats


def _time_packing(turns: int) -> dict[str, float]:
    padded = PaddedList([torch.randn(p.shape, device="cuda") for p in _resnet().parameters()])
    whole = torch.randn(padded.length, device="cuda")
    flat, found = whole.half(), Flags(len(padded.tensors))
    packer = fused_packer(flat.device)
    contenders: dict[str, Callable[[], object]] = {
        "Roundel": lambda: packer.pack(padded, 0, flat, Reduction(prescale=0.25), found.words),
        "one flat cast": lambda: flat.copy_(whole),
    }
    times = [{name: _gpu_seconds(c) for name, c in contenders.items()} for _ in range(turns + 1)]
    return {name: statistics.median(turn[name] for turn in times[1:]) for name in contenders}


def measure_alone(batch: int, turns: int) -> dict[str, Any]:
    """With one rank, Roundel is made to hook, pack and unpack as it would with more."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    steps = _time_steps(["plain", "DDP", "Roundel"], batch, 25 * turns)
    # Turn by turn, since a host's speed drifts by more than either adds.
    added = {
        kind: list(map(operator.sub, steps[kind], steps["plain"])) for kind in ("Roundel", "DDP")
    }
    results = {
        "gpu": torch.cuda.get_device_name(),
        "pack": _time_packing(turns),
        "step": timing.medians(steps),
        "added": timing.medians(added),
    }
    dist.destroy_process_group()
    return results


def measure_sharing(batch: int, turns: int) -> dict[str, Any]:
    timing.start_gloo()
    ours, theirs = torch.rand(2, 2**24, device="cuda") + lifecycle.rank()

    def finished(call: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> None:
        call(tensor)
        torch.cuda.synchronize()

    contenders = {
        "Roundel": functools.partial(finished, allreduce_, ours),
        "Gloo": functools.partial(finished, dist.all_reduce, theirs),
    }
    results = {
        "allreduce": timing.interleave(contenders, turns=turns),
        "shared step": timing.medians(_time_steps(["DDP over Gloo", "Roundel"], batch, 3 * turns)),
    }
    dist.destroy_process_group()
    return results
