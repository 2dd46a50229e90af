"""The limit on open files, whose usual soft value of 1,024 is too low for a large job."""

import contextlib
import errno
import os
import resource

from roundel._errors import StartupError

_FOR_EACH_RANK = 8  # One in the store, and one in each group that exchanges data with that rank.
_FOR_THE_REST = 1024


def raise_limit(ranks: int) -> None:
    """Make room for a job of `ranks`, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FOR_EACH_RANK * ranks + _FOR_THE_REST
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))


def require(count: int) -> None:
    """Raise OSError unless `count` more files can be opened.

    The store and Gloo accept connections in threads of their own, which report no failure.
    """
    if (
        0
        <= resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        < len(os.listdir("/proc/self/fd")) + count
    ):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def reserve_for_store(ranks: int) -> None:
    """Fail early if `ranks` cannot all connect to a store in this process."""
    raise_limit(ranks)
    try:
        require(ranks + 16)
    except OSError as error:
        raise cannot(f"serve the rendezvous of {ranks} ranks", error) from None


def ran_out(error: BaseException) -> bool:
    """PyTorch and Gloo give only the text of an errno."""
    return os.strerror(errno.EMFILE) in str(error)


def advice() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"This process may open only {limit} files. Raise the limit with `ulimit -n`, or if that "
        "is refused, in /etc/security/limits.conf or the container's settings."
    )


def cannot(action: str, error: BaseException) -> StartupError:
    return StartupError(f"Cannot {action}: {error}" + f"\n{advice()}" * ran_out(error))
