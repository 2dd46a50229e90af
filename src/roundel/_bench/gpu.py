"""`roundel bench gpu`: allreduces, training steps and the packing kernel, beside their peers."""

import argparse
import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from roundel._bench import gpu_steps, harness, report, timing, traffic
from roundel._bench.report import Comparison
from roundel._collectives.verbs import moving, reducing
from roundel._job import lifecycle
from roundel._kernels.flags import Flags
from roundel._kernels.packers import fused_packer
from roundel._kernels.packing import PaddedList
from roundel._kernels.reduction import Reduction

_PEER = "ProcessGroupNCCL"
_PARTS = ("nccl", "step", "graph", "pack", "shared", "traffic")


def register(benchmarks: Any) -> None:
    about = "time allreduces and training steps on a GPU, and count the bytes that leave a host"
    parser = benchmarks.add_parser("gpu", help=about, description=about)
    harness.add_ranks_option(parser)
    parser.add_argument(
        "--batch", type=harness.positive, default=32, help="images for each rank (default 32)"
    )
    parser.add_argument("--turns", type=harness.positive, default=9, help="of each (default 9)")
    parser.add_argument(
        "--only", nargs="+", choices=_PARTS, default=_PARTS, help="`traffic` needs no GPU"
    )
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    parts, batch, turns = set(arguments.only), arguments.batch, arguments.turns
    title = "Roundel and its peers"
    if parts - {"traffic"}:
        if not torch.cuda.is_available():
            raise SystemExit("This benchmark needs a CUDA GPU. `roundel doctor` says what is here.")
        title += f" on {torch.cuda.get_device_name()}"
    if parts - {"traffic", "nccl"} and not importlib.util.find_spec("torchvision"):
        raise SystemExit("This benchmark needs ResNet-50: pip install torchvision")

    def on_ranks(ranks: int, work: Callable[..., Any], *options: Any) -> list[Comparison]:
        found: list[Comparison] = harness.run_on_ranks(functools.partial(work, *options), ranks)
        return found

    results = []
    if "nccl" in parts:
        results += on_ranks(max(arguments.num_proc, 2), measure_nccl, turns)
    if parts & {"step", "graph"}:
        results += on_ranks(2, gpu_steps.measure_alone, parts, batch, turns)
    if "pack" in parts:
        results += on_ranks(1, measure_packing, turns)
    if "shared" in parts:
        results += on_ranks(arguments.num_proc, measure_sharing, batch, turns)
    if "traffic" in parts:
        results += traffic.measure()
    columns = ["", "Roundel", "peer", "its figure", "ratio"]
    rows = [result.row() for result in results]
    report.show(arguments, title, columns, rows, [result._asdict() for result in results])
    return 0


def measure_nccl(turns: int) -> list[Comparison]:
    """A blocking allreduce, until the call returns and until the GPU has finished.

    PyTorch's communicators are blocking unless it is told otherwise. Those cost the host less.
    """
    timing.start_nccl()
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    nonblocking = dist.new_group(pg_options=options)
    calls: dict[str, Callable[[torch.Tensor], object]] = {
        "Roundel": functools.partial(reducing.allreduce_, op="sum"),
        _PEER: dist.all_reduce,
        "the same, nonblocking": functools.partial(dist.all_reduce, group=nonblocking),
    }

    def seconds(name: str, tensor: torch.Tensor) -> list[float]:
        tensor.uniform_()
        torch.cuda.synchronize()
        moving.barrier()
        began = time.perf_counter()
        calls[name](tensor)
        returned = time.perf_counter()
        torch.cuda.synchronize()
        own = torch.tensor([returned - began, time.perf_counter() - began], device="cpu")
        return reducing.allreduce(own, op="max").tolist()

    results = []
    for megabytes in (25, 100):
        tensor = torch.empty(megabytes * 2**18, device="cuda")
        times: dict[str, list[list[float]]] = {name: [] for name in calls}
        for turn in range(3 + 5 * turns):
            for name in random.Random(turn).sample(list(calls), len(calls)):
                times[name].append(seconds(name, tensor))
        what = f"{megabytes} MB allreduce, {lifecycle.size()} ranks over NCCL"
        host, whole = (
            {name: statistics.median(turn[i] for turn in own[3:]) for name, own in times.items()}
            for i in range(2)
        )
        results.append(Comparison(what, whole["Roundel"], _PEER, whole[_PEER]))
        ours = host.pop("Roundel")
        results += [Comparison("    the host's time for it", ours, *peer) for peer in host.items()]
    dist.destroy_process_group()
    return results


def _gpu_seconds(call: Callable[[], object], repeats: int = 20) -> float:
    torch.cuda._sleep(20_000_000)  # All launches are queued by the time that the first starts.
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    for _ in range(repeats):
        call()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000 / repeats


def measure_packing(turns: int) -> list[Comparison]:
    shapes = [parameter.shape for parameter in gpu_steps.resnet().parameters()]
    padded = PaddedList([torch.randn(shape, device="cuda") for shape in shapes])
    whole = torch.randn(padded.length, device="cuda")
    flat, found = whole.half(), Flags(len(padded.tensors))
    packer = fused_packer(flat.device)
    contenders: dict[str, Callable[[], object]] = {
        "Roundel": lambda: packer.pack(padded, 0, flat, Reduction(prescale=0.25), found.words),
        "one flat cast": lambda: flat.copy_(whole),
    }
    times = [{name: _gpu_seconds(c) for name, c in contenders.items()} for _ in range(turns + 1)]
    medians = {name: statistics.median(turn[name] for turn in times[1:]) for name in contenders}
    return [Comparison.of("pack ResNet-50's gradients to float16, GPU time", medians)]


def measure_sharing(batch: int, turns: int) -> list[Comparison]:
    """All ranks on the first GPU, which NCCL refuses."""
    timing.start_gloo()
    ours, theirs = torch.rand(2, 2**24, device="cuda") + lifecycle.rank()

    def finished(call: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> None:
        call(tensor)
        torch.cuda.synchronize()

    contenders = {
        "Roundel": functools.partial(finished, reducing.allreduce_, ours),
        "Gloo": functools.partial(finished, dist.all_reduce, theirs),
    }
    sharing = f"{lifecycle.size()} ranks sharing the GPU"
    results = [
        Comparison.of(f"64 MB allreduce, {sharing}", timing.interleave(contenders, turns=turns)),
        Comparison.of(f"ResNet-50 step, {sharing}", gpu_steps.time_shared(batch, turns)),
    ]
    dist.destroy_process_group()
    return results
