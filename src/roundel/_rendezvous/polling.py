"""Waiting for something that can only be asked about, such as a key in a store."""

import math
import time
from collections.abc import Iterator


def attempts(timeout: float = math.inf, longest_pause: float = 0.05) -> Iterator[float]:
    """Yield the seconds waited so far, once for each attempt, and pause between attempts.

    Pauses grow with the wait, so a prompt answer is seen promptly and a long wait costs little.
    The last attempt is the first one that begins after `timeout`.
    """
    began = time.monotonic()
    while (waited := time.monotonic() - began) <= timeout:
        yield waited
        time.sleep(min(0.0002 + waited / 8, longest_pause))
    yield waited
