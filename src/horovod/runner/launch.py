"""The `horovodrun` command."""

import importlib.util
from collections.abc import Sequence

from horovod.runner import _flags
from horovod.runner._installation import HOROVOD_VERSION
from roundel import __version__
from roundel._adapter import launcher

__all__ = ["run_commandline"]


def _describe_build() -> str:
    """In the layout of `horovodrun --check-build`, which scripts search for "[X] PyTorch"."""
    import torch.distributed as dist

    has_mpi, find = launcher.why_no_mpi() is None, importlib.util.find_spec
    sections: dict[str, dict[str, object]] = {
        "Frameworks": {"TensorFlow": find("tensorflow"), "PyTorch": True, "MXNet": find("mxnet")},
        "Controllers": {"MPI": has_mpi, "Gloo": True},
        "Tensor Operations": {
            "NCCL": dist.is_nccl_available(),
            "DDL": False,
            "CCL": False,
            "MPI": has_mpi,
            "Gloo": True,
        },
    }
    lines = [f"Horovod v{HOROVOD_VERSION}, served by Roundel {__version__}:"]
    for title, items in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in items.items()]
    return "\n".join(lines)


def run_commandline(argv: Sequence[str] | None = None) -> None:
    """Run the job that the command line describes, and exit with its status if it fails."""
    given = _flags.build_parser().parse_args(argv)
    if given.check_build:
        print(_describe_build())
    elif status := launcher.launch("horovodrun", given.command, lambda: _flags.to_options(given)):
        raise SystemExit(status)


if __name__ == "__main__":
    run_commandline()
