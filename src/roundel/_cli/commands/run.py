"""`roundel run`: start a command on every rank of a job."""

import argparse
from typing import Any

from roundel._launch import arguments
from roundel._launch.options import TAG, Options


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="start a command on every rank of a job",
        description="Start a command on every rank of a job, on this host or over ssh. "
        "If a rank fails, the job ends with its status and its error is shown last.",
        usage="%(prog)s [-np N] [-H HOST:SLOTS,...] [options] COMMAND ...",
        epilog="example: roundel run -np 4 python train.py",
        allow_abbrev=False,
    )
    arguments.add_shared(parser)
    parser.add_argument(
        "--tag",
        choices=["all", "others", "none"],
        default="all",
        help="whose lines start with their rank: all (default), all but rank 0's, or none",
    )
    parser.add_argument(
        "--mpi",
        action="store_true",
        help="start the ranks with mpirun, and send data between hosts over MPI (needs mpi4py)",
    )
    parser.set_defaults(run=run)


def run(given: argparse.Namespace) -> int:
    def options() -> Options:
        tag = "" if given.tag == "none" else TAG
        settings = {"controller": "mpi"} if given.mpi else {}
        return arguments.to_options(given, settings, tag=tag, plain_rank_0=given.tag == "others")

    return arguments.launch("roundel", given.command, options)
