"""Makes this process's disk behave like a full one, or like a network mount that can do little."""

import contextlib
import errno
import os
import resource
import stat
from unittest import mock

ordinary = contextlib.nullcontext


@contextlib.contextmanager
def full_after(size):
    """The kernel refuses to let any file grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def limited():
    """No chmod, no locks, and no fsync of a folder."""

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    with (
        mock.patch("os.chmod", side_effect=OSError(errno.EPERM, "Operation not permitted")),
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")),
        mock.patch("os.fsync", fsync),
    ):
        yield
