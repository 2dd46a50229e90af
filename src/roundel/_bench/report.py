"""Shows a benchmark's results as a table, and as JSON."""

import argparse
import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from roundel._kernels import native
from roundel._tables import print_table
from roundel._version import __version__


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write the results to FILE; with no FILE, print them in place of the table",
    )


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


class Comparison(NamedTuple):
    what: str
    ours: float
    peer: str
    theirs: float
    unit: str = "seconds"  # or "bytes"

    @classmethod
    def of(cls, what: str, seconds: Mapping[str, float]) -> "Comparison":
        """From the times of "Roundel" and of one peer."""
        (peer,) = seconds.keys() - {"Roundel"}
        return cls(what, seconds["Roundel"], peer, seconds[peer])

    def row(self) -> list[str]:
        ours, theirs = (
            duration(value) if self.unit == "seconds" else f"{value / 2**20:.1f} MB"
            for value in (self.ours, self.theirs)
        )
        return [self.what, ours, self.peer, theirs, f"{self.ours / self.theirs:.3f}"]


def show(
    arguments: argparse.Namespace,
    title: str,
    columns: Sequence[str],
    rows: Sequence[Sequence[object]],
    results: Any,
) -> None:
    """Print the table, and write `results` where the --json option says."""
    machine = {
        "roundel": __version__,
        "torch": torch.__version__,
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "vectors": None if native.missing else native.core.isa(),
    }
    text = json.dumps({"benchmark": title, "machine": machine, "results": results}, indent=2)
    if arguments.json == "-":
        return print(text)
    print_table(title, columns, rows)
    if arguments.json:
        Path(arguments.json).write_text(text + "\n")
