"""`roundel plan`: how well a job would scale, before the hosts are booked."""

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

from roundel._launch.arguments import number
from roundel._plan import GPU_STRATEGIES, NVLINK_GBITS, STRATEGIES, Cluster, predict
from roundel._tables import print_table


def _amount(units: dict[str, float], example: str, most: float = 1e15) -> Callable[[str], float]:
    def parse(text: str) -> float:
        spelled = text.strip().lower().replace("_", "")
        unit = max((unit for unit in units if spelled.endswith(unit)), key=len)
        try:
            if 1e-9 <= (value := float(spelled.removesuffix(unit)) * units[unit]) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a usable amount; write it as {example}")

    return parse


_SIZE = _amount(
    {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "mb": 1e6 / 4, "gb": 1e9 / 4}, "25.6M or 102MB"
)
_COUNT = number(int, 1, 10**6)
_TIME = _amount({"": 1, "s": 1, "ms": 1e-3, "us": 1e-6}, "0.25s or 250ms")
_RATE = _amount({"": 1, "gbit": 1, "gbit/s": 1, "mbit": 1e-3, "mbit/s": 1e-3}, "25 or 25gbit")
_SHARE = _amount({"": 1, "%": 0.01}, "0.6 or 60%", most=1)


def register(commands: Any) -> None:
    about = "predict the scaling efficiency of flat, hierarchical and half-precision runs"
    parser = commands.add_parser("plan", help=about, description=about.capitalize() + ".")
    needed = parser.add_argument_group("required options")
    for flag, kind, text in [
        ("--model-size", _SIZE, "parameters (25.6M, 7B), or their bytes in float32 (102MB)"),
        ("--step-time", _TIME, "one rank's step with no communication (250ms)"),
        ("--hosts", _COUNT, "how many hosts"),
        ("--ranks-per-host", _COUNT, "how many ranks on each"),
        ("--link", _RATE, "each host's network link, in Gbit/s"),
    ]:
        needed.add_argument(flag, type=kind, required=True, help=text)
    for flag, kind, default, text in [
        ("--latency", _TIME, Cluster.latency_seconds, "of one message, in seconds"),
        ("--backward-share", _SHARE, Cluster.backward_share, "the backward pass's part of a step"),
    ]:
        parser.add_argument(
            flag, type=kind, default=default, help=f"{text} (default {default:.2g})"
        )
    parser.add_argument(
        "--local-link",
        type=_RATE,
        help=f"between the ranks of a host, in Gbit/s (default {Cluster.local_gbits:g}, or "
        f"{NVLINK_GBITS:g} with --gpus)",
    )
    parser.add_argument("--gpus", action="store_true", help="each rank has a GPU, and uses NCCL")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=run)


def run(a: argparse.Namespace) -> int:
    cluster = Cluster(
        a.model_size,
        a.step_time,
        a.hosts,
        a.ranks_per_host,
        a.link,
        a.local_link or (NVLINK_GBITS if a.gpus else Cluster.local_gbits),
        a.latency,
        a.backward_share,
    )
    predictions = [
        predict(cluster, strategy) for strategy in (GPU_STRATEGIES if a.gpus else STRATEGIES)
    ]
    if a.json:
        print(json.dumps([dataclasses.asdict(p) for p in predictions], indent=2))
        return 0
    print_table(
        f"Predicted for {a.hosts} x {a.ranks_per_host} ranks",
        ["allreduce", "MB from each host", "communication ms", "step ms", "efficiency"],
        [
            [
                p.strategy,
                f"{p.bytes_per_host / 1e6:.1f}",
                f"{p.communication_seconds * 1e3:.1f}",
                f"{p.step_seconds * 1e3:.1f}",
                f"{p.efficiency:.1%}",
            ]
            for p in predictions
        ],
    )
    return 0
