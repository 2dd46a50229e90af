"""Which Horovod this is, and whether another one shares its folder."""

import importlib.metadata
import sys

from roundel._adapter import log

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
