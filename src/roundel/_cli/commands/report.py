"""`roundel report`: what a timeline says about a job's communication."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from roundel._tables import print_table
from roundel._tracing.analysis import Summary, summarise


def register(commands: Any) -> None:
    about = "say where a timeline's communication time went"
    parser = commands.add_parser("report", help=about, description=about.capitalize() + ".")
    parser.add_argument("trace", type=Path, help="a file written by --timeline-filename")
    parser.add_argument("--top", type=int, default=10, help="how many tensors to list (default 10)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        summary = summarise(arguments.trace)
    except (OSError, ValueError) as error:
        print(f"roundel report: {error}", file=sys.stderr)
        return 1
    summary.tensors = summary.tensors[: max(arguments.top, 0)]
    if arguments.json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
    else:
        _show(summary)
    return 0


def _show(summary: Summary) -> None:
    steps = summary.steps or 1
    elapsed = sum(rank.elapsed_ms for rank in summary.ranks) / len(summary.ranks)
    exposed = sum(rank.exposed_ms for rank in summary.ranks) / len(summary.ranks)
    whole = f"a step of {elapsed / steps:.2f} ms ({steps} steps)" if summary.steps else "the trace"
    share = exposed / (elapsed or 1)
    print(f"Exposed communication: {exposed / steps:.2f} ms, {share:.0%} of {whole}.")
    waiting = sum(rank.waiting_ms for rank in summary.ranks) / len(summary.ranks)
    print(f"  Waiting for slower ranks: {waiting / steps:.2f} ms.")
    print(f"  Moving data: {(exposed - waiting) / steps:.2f} ms.")
    slowest = max(summary.ranks, key=lambda rank: rank.kept_waiting_ms)
    if delay := slowest.kept_waiting_ms:
        print(f"The others wait most for rank {slowest.rank}: {delay:.1f} ms in all.")
    print_table(
        "Ranks",
        [
            "rank",
            "exposed ms",
            "exposed",
            "waiting ms",
            "moving ms",
            "last to arrive",
            "kept others waiting, ms",
        ],
        [
            [
                r.rank,
                f"{r.exposed_ms:.1f}",
                f"{r.exposed_ms / (r.elapsed_ms or 1):.0%}",
                f"{r.waiting_ms:.1f}",
                f"{r.moving_ms:.1f}",
                r.last_to_arrive,
                f"{r.kept_waiting_ms:.1f}",
            ]
            for r in summary.ranks
        ],
    )
    print_table(
        "Costliest tensors",
        ["tensor", "calls", "MB", "transfer ms"],
        [
            [t.name, t.calls, f"{t.bytes / 2**20:.2f}", f"{t.transfer_ms:.2f}"]
            for t in summary.tensors
        ],
    )
