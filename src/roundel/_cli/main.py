"""Parses the command line and runs the chosen subcommand."""

import argparse
import sys
from collections.abc import Sequence

from roundel._cli.commands import bench, doctor, plan, report, run, top
from roundel._version import __version__


def build_parser(with_benchmarks: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="roundel", description="Train one model on many processes, GPUs and hosts."
    )
    parser.add_argument("--version", action="version", version=f"roundel {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    bench.register(subparsers, listed_only=not with_benchmarks)
    for command in (doctor, plan, report, run, top):
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = build_parser(with_benchmarks=words[:1] == ["bench"]).parse_args(words)
    status: int = arguments.run(arguments)
    return status
