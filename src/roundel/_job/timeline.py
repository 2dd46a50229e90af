"""The timeline of the default job, from inside a program."""

import os

from roundel._job.lifecycle import current_job


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record every rank's operations in one Chrome trace, which rank 0 writes to `file_path`.

    Call it on every rank, or on rank 0 alone; the others then follow a moment later.
    """
    current_job("start_timeline()").watchdog.timeline.start(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stop recording. When rank 0's call returns, the file is complete."""
    current_job("stop_timeline()").watchdog.timeline.stop()
