"""The `horovodrun` command."""

from collections.abc import Sequence

from horovod.runner import _flags, _installation
from roundel._launch import arguments

__all__ = ["run_commandline"]


def run_commandline(argv: Sequence[str] | None = None) -> None:
    """Run the job that the command line describes, and exit with its status if it fails."""
    given = _flags.build_parser().parse_args(argv)
    if given.check_build:
        print(_installation.describe_build())
    elif status := arguments.launch("horovodrun", given.command, lambda: _flags.to_options(given)):
        raise SystemExit(status)


if __name__ == "__main__":
    run_commandline()
