"""Which Horovod this is, and whether another one shares its folder."""

import importlib.metadata
import importlib.util
import sys

import torch.distributed as dist

from roundel._launch import mpirun
from roundel._log import log
from roundel._version import __version__

HOROVOD_VERSION = "0.28.1"  # The release whose interface is served. Clients compare it.


def warn_of_real_horovod() -> None:
    try:
        version = importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return
    log.warning(
        "Horovod %s is installed alongside Roundel. Both own the `horovod` package and the "
        "`horovodrun` command, so their files may be mixed. Run `%s -m pip uninstall horovod "
        "roundel`, then install Roundel again.",
        version,
        sys.executable,
    )


def describe_build() -> str:
    """In the layout of `horovodrun --check-build`, which scripts search for "[X] PyTorch"."""
    has_mpi, find = mpirun.missing() is None, importlib.util.find_spec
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
