"""The timeline of the default job, from inside a program."""

import os

from roundel._job.lifecycle import current_job


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record every rank's operations in one trace, which Perfetto and `roundel report` read.

    Call it on every rank, or on rank 0 alone. The others then follow a moment later.

    Args:
        file_path: Where rank 0 writes the trace.
        mark_cycles: Also mark each pass through the transport.
    """
    current_job("start_timeline()").watchdog.timeline.start(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stop recording, on the ranks that started it. When rank 0 returns, the file is complete."""
    current_job("stop_timeline()").watchdog.timeline.stop()
