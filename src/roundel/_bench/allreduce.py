"""`roundel bench allreduce`: the public call beside MPI and Gloo, in the same processes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from roundel._bench import harness, report, timing
from roundel._collectives.ops import Sum
from roundel._collectives.verbs.moving import allgather, broadcast_
from roundel._collectives.verbs.reducing import allreduce_, allreduce_async_
from roundel._job import lifecycle

_UNITS = {"KB": 2**10, "MB": 2**20, "GB": 2**30, "B": 1}
_SMALL = 64 * 2**10  # Up to here a call's overhead counts, so the other calls are timed too.


def parse_size(text: str) -> int:
    spelled = text.strip().upper()
    unit = next((unit for unit in _UNITS if spelled.endswith(unit)), "")
    count = spelled.removesuffix(unit).strip()
    if not count.isdecimal() or not 4 <= int(count) * _UNITS.get(unit, 1) <= 2**31 - 4:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 4B to under 2GB, as in 16MB")
    return int(count) * _UNITS.get(unit, 1) // 4 * 4


def spell_size(size: int) -> str:
    unit = max((unit for unit in _UNITS if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit}"


def register(benchmarks: Any) -> None:
    about = "time a float32 sum in place, beside MPI (if mpi4py is installed) and Gloo"
    parser = benchmarks.add_parser("allreduce", help=about, description=about)
    harness.add_ranks_option(parser)
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[4 * 2**10, 2**20, 16 * 2**20, 64 * 2**20],
        metavar="SIZE",
        help="bytes in the tensor (default: 4KB 1MB 16MB 64MB)",
    )
    parser.add_argument("--turns", type=harness.positive, default=15, help="of each (default 15)")
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    work = functools.partial(measure, arguments.sizes, arguments.turns)
    results = harness.run_beside_mpi(work, arguments.num_proc)

    def cell(seconds: dict[str, float], name: str) -> str:
        compared = name != "Roundel" and name in seconds
        ratio = f" ({seconds[name] / seconds['Roundel']:.2f}x)" if compared else ""
        return report.duration(seconds.get(name)) + ratio

    names = max((result["seconds"] for result in results), key=len)
    rows = [[name, *(cell(result["seconds"], name) for result in results)] for name in names]
    title = f"allreduce on {arguments.num_proc} ranks; in brackets, the time over Roundel's"
    report.show(arguments, title, ["", *map(spell_size, arguments.sizes)], rows, results)
    return 0


def measure(sizes: list[int], turns: int, mpi: Any) -> list[dict[str, Any]]:
    timing.start_gloo()
    results = [
        {"bytes": size, "seconds": timing.interleave(_contenders(size, mpi), turns=turns)}
        for size in sizes
    ]
    dist.destroy_process_group()
    return results


def _contenders(size: int, mpi: Any) -> dict[str, Callable[[], object]]:
    def data(dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.rand(size // dtype.itemsize).add_(lifecycle.rank()).to(dtype)

    ours, half, bfloat, gloo = data(), data(torch.float16), data(torch.bfloat16), data()
    contenders: dict[str, Callable[[], object]] = {
        "Roundel": lambda: allreduce_(ours, op=Sum),
        "float16": lambda: allreduce_(half, op=Sum),
        "bfloat16": lambda: allreduce_(bfloat, op=Sum),
    }
    if size <= _SMALL:
        contenders |= {
            "async and wait": lambda: allreduce_async_(ours, op=Sum).wait(),
            "broadcast": lambda: broadcast_(ours),
            "allgather": lambda: allgather(ours),
        }
    if mpi:
        # NumPy arrays are mpi4py's quickest buffers, and which form is quicker varies with size.
        source, target = data().numpy(), data().numpy()
        reduce, in_place, vendor = mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE, mpi.get_vendor()[0]
        forms: dict[str, Callable[[], object]] = {
            "in place": lambda: reduce(in_place, target),
            "to another": lambda: reduce(source, target),
        }
        seconds = timing.interleave(forms, turns=3)
        contenders[vendor] = forms[min(seconds, key=seconds.__getitem__)]
    original, copy = data(), data()
    return contenders | {
        "Gloo": lambda: dist.all_reduce(gloo),
        "one copy": lambda: copy.copy_(original),
    }
