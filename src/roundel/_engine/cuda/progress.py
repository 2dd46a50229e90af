"""Notices an operation that all ranks have queued on their GPUs, and that does not finish there.

The hosts have agreed on it and gone on, so the stall check of `_health` sees nothing amiss.
"""

from collections import deque
from typing import Protocol

from roundel._engine.fault import Fault
from roundel._engine.request import Request, label_of
from roundel._log import log
from roundel._settings import Settings

_CAUSES = (
    "The usual causes are an earlier kernel that does not end on some rank, a link that has failed "
    "or is misconfigured (NCCL_DEBUG=INFO and `dmesg` tell), and other NCCL calls, such as those "
    "of torch.distributed, that ranks make in different orders."
)


class Event(Protocol):
    def query(self) -> bool: ...


class Progress:
    """One thread adds operations, and another calls `review`. `place` names the GPU."""

    def __init__(self, settings: Settings, place: str) -> None:
        self._settings = settings
        self._place = place
        self._queued: deque[tuple[Event, str, str | None, int]] = deque()
        self._oldest: object = None  # What is being timed.
        self._since = self._warned_at = 0.0

    def add(self, request: Request, done: Event) -> None:
        self._queued.append((done, request.spec.kind, request.name, request.key))

    def review(self, now: float, connecting: str | None = None) -> Fault | None:
        """Warn if the oldest operation has stood still. Returns a fault if it has for too long.

        `connecting` names an operation that NCCL has not queued yet. The start timeout ends that.
        """
        queued, settings = self._queued, self._settings
        if (count := len(queued)) and queued[count - 1][0].query():  # Then so are all before it.
            for _ in range(count):
                queued.popleft()
        while queued and queued[0][0].query():
            queued.popleft()
        oldest = queued[0] if queued else connecting
        if oldest != self._oldest:
            self._oldest, self._since, self._warned_at = oldest, now, now
        if not oldest or settings.stall_check_disable:
            return None
        waited = now - self._since
        if isinstance(oldest, str):
            stood = f"{oldest} has waited {waited:.0f} s for NCCL to connect {self._place}"
        else:
            stood = f"{label_of(*oldest[1:])} has stood still on {self._place} for {waited:.0f} s"
            if 0 < settings.stall_shutdown_time_seconds <= waited:
                limit = "which is the limit that ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS sets"
                return Fault("deadlock", f"{stood}, {limit}.\n{_CAUSES}")
        if now - self._warned_at >= max(settings.stall_check_time_seconds, 1):
            self._warned_at = now
            log.warning("%s", f"{stood}. The job goes on waiting.\n{_CAUSES}")
        return None
