"""Anonymous files. conda's builds of Python lack `os.memfd_create`, so this asks the C library."""

import ctypes
import errno
import os
import tempfile

_CLOSE_ON_EXEC = 1
_call = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def create(name: str) -> int:
    """A descriptor, or an OSError if the system or a sandbox gives none."""
    if _call is None:
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    if (fd := _call(name.encode(), _CLOSE_ON_EXEC)) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"memfd_create: {os.strerror(code)}")
    return int(fd)


def create_or_temporary(name: str) -> int:
    """For uses that a deleted file on disk can serve, though /proc will not show its name."""
    try:
        return create(name)
    except OSError:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
