"""The save that is being written in the background. A process has one at a time."""

import functools
import os
import threading
from collections.abc import Callable

from roundel import _exits
from roundel._errors import PeerLostError
from roundel._job.job import Job
from roundel._log import log
from roundel.checkpoint._container import CheckpointError

_latest: "SaveHandle | None" = None


class SaveHandle:
    """What `save(wait=False)` returns. Any rank may call its methods: they do not communicate."""

    def __init__(self) -> None:
        self._failure: str | None = None
        self._reported = False
        self._ended = threading.Event()

    def _run(self, write: Callable[[], None], job: Job | None) -> None:
        try:
            write()
        except Exception as error:
            # An elastic job recovers from the loss of a rank, and saves again later.
            self._reported = isinstance(error, PeerLostError) and bool(job and job.settings.elastic)
            self._failure = f"A save in the background failed. {error}"
            if not job or job.rank == 0:  # The job may be killed before its next call.
                log.error("%s", self._failure)
        finally:
            self._ended.set()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return when the whole checkpoint is on disk. It can be called again.

        Raises:
            CheckpointError: If any rank could not write. The previous checkpoint stands.
        """
        self._ended.wait()
        self._reported = True
        if self._failure:
            raise CheckpointError(self._failure)


def start(write: Callable[[], None], job: Job | None) -> SaveHandle:
    """Run `write` in a thread. It is no daemon, so the interpreter waits for it before it exits."""
    global _latest
    handle = SaveHandle()
    threading.Thread(None, handle._run, "roundel-save", [write, job], daemon=False).start()
    _latest = handle
    _finish_at_exit(os.getpid())
    if job and finish not in job.before_shutdown:
        job.before_shutdown.append(finish)
    return handle


def has_failure() -> bool:
    """Whether a save has failed, and no call on this rank has raised that yet."""
    return bool(_latest and _latest._failure and not _latest._reported)


def take_failure() -> str | None:
    """Wait for the save in the background, and return a failure that has not been raised yet."""
    try:
        finish()
    except CheckpointError as error:
        return str(error)
    return None


def finish() -> None:
    """Wait for the save in the background, and raise its failure unless that has been done."""
    if _latest:
        _latest._ended.wait()
        if not _latest._reported:
            _latest.wait()


@functools.cache
def _finish_at_exit(pid: int) -> None:
    _exits.at_exit(lambda uncaught_error: None if uncaught_error else finish())


def _after_fork() -> None:
    global _latest
    _latest = None


os.register_at_fork(after_in_child=_after_fork)
