"""A Chrome trace that is a whole JSON array after every write, and so survives a crash."""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import Any

FORMAT = 1
Event = dict[str, Any]

_END = b"\n]\n"
_ORIGIN = "start_time_since_epoch_in_micros"
_begun: set[str] = set()


def was_begun(path: str) -> bool:
    """Whether this process has written to that trace before."""
    return os.path.abspath(path) in _begun


def _origin_of(path: str) -> float | None:
    """When a trace began, if it is there and whole."""
    try:
        with open(path, "rb") as file:
            header = file.read(1024).splitlines()[1].rstrip(b",")
            file.seek(-len(_END), os.SEEK_END)
            return json.loads(header)["args"][_ORIGIN] / 1e6 if file.read() == _END else None
    except (OSError, ValueError, LookupError):
        return None


class TraceFile:
    """With `resume`, a trace that is there already is continued and not replaced.

    A write that fails is undone, and closes the file.
    """

    def __init__(self, path: str, *, resume: bool) -> None:
        origin = _origin_of(path) if resume else None
        self.path = os.path.realpath(path)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if origin else os.O_TRUNC), 0o666)
        _begun.add(os.path.abspath(path))
        self._origin = origin or time.time()
        self._end = os.fstat(self._fd).st_size - len(_END) if origin else 0
        if not origin:
            about = {"format": FORMAT, _ORIGIN: int(self._origin * 1e6)}
            header = {"name": "roundel", "ph": "M", "pid": 0, "args": about}
            self._extend("[")
            self._extend("\n" + json.dumps(header))

    def append(self, events: Iterable[Event], shift: float = 0.0) -> None:
        """Times are in seconds since the epoch, on a clock that is `shift` behind this one."""
        lines = []
        for event in events:
            if "ts" in event:
                event["ts"] = round((event["ts"] + shift - self._origin) * 1e6, 1)
            if "dur" in event:
                event["dur"] = round(event["dur"] * 1e6, 1)
            lines.append(",\n" + json.dumps(event))
        if lines:
            self._extend("".join(lines))

    def _extend(self, text: str) -> None:
        data, written = text.encode() + _END, 0
        try:
            while written < len(data):  # A disk that fills up takes a part, and then raises.
                written += os.pwrite(self._fd, data[written:], self._end + written)
        except OSError:
            with contextlib.suppress(OSError), contextlib.closing(self):
                if self._end:
                    os.ftruncate(self._fd, self._end + len(_END))
                    os.pwrite(self._fd, _END, self._end)
                elif os.path.isfile(self.path):  # There is no room even for an empty array.
                    os.remove(self.path)
            raise
        self._end += len(text)

    def close(self) -> None:
        os.close(self._fd)
