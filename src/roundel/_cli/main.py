"""Parses the command line and runs the chosen subcommand."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

from roundel._cli import commands
from roundel._version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="roundel", description="Train one model on many processes, GPUs and hosts."
    )
    parser.add_argument("--version", action="version", version=f"roundel {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    status: int = arguments.run(arguments)
    return status
