"""`roundel bench cluster`: checks and times allreduces on the GPUs of the job that it runs in."""

import argparse
import dataclasses
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._bench import harness, report, timing
from roundel._bench.allreduce import parse_size, spell_size
from roundel._collectives.objects import allgather_object
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.verbs import moving, reducing
from roundel._errors import name_ranks
from roundel._job import lifecycle

Pair = tuple[int, int]
Allreduce = Callable[[Tensor], object]

_DTYPES = (torch.float32, torch.bfloat16)
_PEER = "ProcessGroupNCCL"
_CALLS = 3  # In a row, so that the host's part of one is hidden behind the GPU's of another.
_SLOW = 0.6  # Of the usual speed of such a link.


def register(benchmarks: Any) -> None:
    about = "check and time allreduces on a job's GPUs; start it with any launcher"
    parser = benchmarks.add_parser("cluster", help=about, description=about)
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[2**16, 2**20, 2**24, 2**28],
        metavar="SIZE",
        help="as 4KB or 1GB (default 64KB 1MB 16MB 256MB)",
    )
    parser.add_argument("--turns", type=harness.positive, default=5, help="of each (default 5)")
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs CUDA GPUs. `roundel doctor` says what is here.")
    lifecycle.init()
    if lifecycle.size() == 1:
        raise SystemExit(
            "Start one rank for each GPU, as in: roundel run -np 8 roundel bench cluster"
        )
    results = measure(arguments.sizes, arguments.turns)
    if lifecycle.rank() == 0:
        _show(arguments, results)
    lifecycle.shutdown()
    return int(bool(results["wrong"]))


def _show(arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    memory = results["memory"]
    rows = [
        [f"{spell_size(case['bytes'])} {case['dtype']}"]
        + [f"{case['bus bandwidth'][name] / 1e9:.2f}" for name in memory]
        for case in results["cases"]
    ]
    rows.append(["GPU memory, MiB", *(f"{taken / 2**20:.0f}" for taken in memory.values())])
    title = f"allreduce on {lifecycle.size()} ranks, bus bandwidth in GB/s"
    report.show(arguments, title, ["", *memory], rows, results)
    if arguments.json != "-":
        print(*results["wrong"] or ["All results were right."], sep="\n")
        print(*results["slow"] or ["No link is much slower than the others of its kind."], sep="\n")
        if results["ranks on a GPU"] > 1:
            print("Ranks share a GPU, so NCCL used sockets, and the speeds say nothing of links.")


def _roundel(algorithm: str) -> Allreduce:
    """An allreduce in a new group of all ranks."""
    job = lifecycle.current_job("roundel bench cluster")
    usual, job.settings = job.settings, dataclasses.replace(job.settings, gpu_algorithm=algorithm)
    members = ProcessSet(range(job.size))
    members._engine, job.settings = job.open_group(range(job.size)), usual
    return functools.partial(reducing.allreduce_, op="sum", process_set=members)


def _is_right(allreduce: Allreduce, tensor: Tensor) -> bool:
    """Two ranks give each element a small whole number, so the sum is exact in any dtype."""
    index, rank = torch.arange(len(tensor), device=tensor.device), lifecycle.rank()
    values, turn = index % 7 + 1, (index - rank) % lifecycle.size()
    allreduce(tensor.copy_(values * (turn == 0) + 2 * values * (turn == 1)))
    return torch.equal(tensor, 3 * values.to(tensor.dtype))


def _free_memory() -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    moving.barrier()
    free = torch.cuda.mem_get_info()[0]
    moving.barrier()
    return free


def measure(sizes: Sequence[int], turns: int) -> dict[str, Any]:
    sharers, ranks = timing.start_nccl(), lifecycle.size()
    cases = [(size, dtype) for dtype in _DTYPES for size in sizes]

    def tensor_for(size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(max(size // dtype.itemsize, 1), dtype=dtype, device="cuda")

    # What is loaded once for all, such as NCCL's kernels, is not to count against the first.
    for dtype in _DTYPES:
        _is_right(reducing.allreduce_, tensor_for(2**21, dtype))
    contenders = {algorithm: _roundel(algorithm) for algorithm in ("auto", "nccl", "ordered")}
    contenders[_PEER] = dist.all_reduce
    memory, wrong = {}, []
    for name, allreduce in contenders.items():
        before = _free_memory()
        for size, dtype in cases:
            verdicts = allgather_object(_is_right(allreduce, tensor_for(size, dtype)))
            if who := [rank for rank, right in enumerate(verdicts) if not right]:
                what = f"{spell_size(size)} of {dtype}"
                wrong.append(f"WRONG: {name} gave a wrong sum of {what} on {name_ranks(who)}.")
        memory[name] = max(allgather_object((before - _free_memory()) // sharers))

    def finished(allreduce: Allreduce, tensor: Tensor) -> None:
        for _ in range(_CALLS):
            allreduce(tensor)
        torch.cuda.synchronize()

    timings = []
    for size, dtype in cases:
        tensor, moved = tensor_for(size, dtype), _CALLS * size * 2 * (ranks - 1) / ranks
        calls = {name: functools.partial(finished, c, tensor) for name, c in contenders.items()}
        speeds = {name: moved / s for name, s in timing.interleave(calls, turns=turns).items()}
        word = str(dtype).removeprefix("torch.")
        timings.append({"bytes": size, "dtype": word, "bus bandwidth": speeds})

    hosts = [info.host for info in lifecycle.current_job("measure").rank_table.infos]
    links = _time_links(hosts, min(max(sizes), 2**26), turns)
    dist.destroy_process_group()
    return {
        "ranks on a GPU": sharers,
        "cases": timings,
        "memory": memory,
        "wrong": wrong,
        "links": [{"ranks": pair, "bytes a second": speed} for pair, speed in links.items()],
        "slow": find_slow(links, hosts),
    }


def pair_rounds(hosts: Sequence[str]) -> list[list[Pair]]:
    """The pairs to try, in rounds that use no rank twice. `hosts` has each rank's host.

    They are the neighbours in a ring of each host's ranks, and in a ring of the hosts.
    """
    by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        by_host[host].append(rank)
    nodes = list(by_host.values())
    pairs = [pair for node in nodes for pair in zip(node, node[1:] + node[:1], strict=True)]
    for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        pairs += zip(node, following, strict=False)
    rounds: list[dict[int, Pair]] = []
    for a, b in dict.fromkeys((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]):
        if (free := next((r for r in rounds if a not in r and b not in r), None)) is None:
            rounds.append(free := {})
        free[a] = free[b] = a, b
    return [list(dict.fromkeys(busy.values())) for busy in rounds]


def _time_links(hosts: Sequence[str], size: int, turns: int) -> dict[Pair, float]:
    """Bytes a second, each way at once."""
    rank, speeds = lifecycle.rank(), {}
    outgoing, incoming = torch.ones(2, size, dtype=torch.uint8, device="cuda")

    def swap(peer: int) -> float:
        began = time.perf_counter()
        both = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    for pairs in pair_rounds(hosts):
        moving.barrier()
        for pair in [pair for pair in pairs if rank in pair]:
            speeds[pair] = size / min(swap(sum(pair) - rank) for _ in range(turns + 1))
    return {pair: speed for theirs in allgather_object(speeds) for pair, speed in theirs.items()}


def find_slow(speeds: Mapping[Pair, float], hosts: Sequence[str]) -> list[str]:
    """A sentence for each slow host, and for each slow pair that no slow host explains."""
    findings = []
    for crossing in (False, True):
        alike = {p: s for p, s in speeds.items() if (hosts[p[0]] != hosts[p[1]]) == crossing}
        if not alike:
            continue
        # Of three hosts, one slow one is in two thirds of the links, so the median would not do.
        usual = sorted(alike.values())[len(alike) * 3 // 4]
        slow = {pair: speed for pair, speed in alike.items() if speed < _SLOW * usual}
        kind = "between hosts" if crossing else "inside a host"
        against = f"GB/s, where links {kind} usually reach {usual / 1e9:.2f}."
        explained = set()
        for host in dict.fromkeys(hosts):
            own = [pair for pair in alike if host in (hosts[pair[0]], hosts[pair[1]])]
            if len(own) > 1 and all(pair in slow for pair in own):
                speed = statistics.median(slow[pair] for pair in own)
                findings.append(f"SLOW: the links of {host} carry {speed / 1e9:.2f} {against}")
                explained.update(own)
        for a, b in sorted(slow.keys() - explained):
            who = f"rank {a} (on {hosts[a]}) and rank {b} (on {hosts[b]})"
            findings.append(f"SLOW: the link of {who} carries {slow[a, b] / 1e9:.2f} {against}")
    return findings
