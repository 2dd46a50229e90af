"""What the launcher's variables say, before `init()`."""

import os

from roundel._adapter.runtime import launched_as

__all__ = ["get_env_rank_and_size"]


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size, or (0, 1) without a launcher. It needs no `init()`.

    Raises:
        RuntimeError: If the variables give only one of the two.
    """
    # Scripts set these two by hand, without the others that `init()` would need.
    if (rank := os.environ.get("HOROVOD_RANK")) and (size := os.environ.get("HOROVOD_SIZE")):
        return int(rank), int(size)
    return launched_as()
