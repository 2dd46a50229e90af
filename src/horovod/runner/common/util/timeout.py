"""A deadline that carries its own error message."""

import time

__all__ = ["Timeout", "TimeoutException"]


class TimeoutException(Exception):
    """A `Timeout` has passed."""


class Timeout:
    """Passes `timeout` seconds from now. In `message`, {activity} stands for what was awaited."""

    def __init__(self, timeout: float, message: str) -> None:
        self._seconds = timeout
        self._deadline = time.monotonic() + timeout
        self._message = message

    def remaining(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def timed_out(self) -> bool:
        return not self.remaining()

    def check_time_out_for(self, activity: str) -> None:
        if self.timed_out():
            text = self._message.replace("{activity}", activity)
            raise TimeoutException(f"{text} The limit was {self._seconds:g} seconds.")
