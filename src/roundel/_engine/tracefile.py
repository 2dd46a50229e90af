"""A Chrome trace that is a whole JSON array after every write, and so survives a crash."""

import json
import os
import time
from collections.abc import Iterable
from typing import Any

FORMAT = 1
Event = dict[str, Any]

_END = b"\n]\n"
_origins: dict[str, float] = {}  # Of the files that this process has begun.


class TraceFile:
    """With `resume`, a file that this process began earlier is continued and not replaced."""

    def __init__(self, path: str, *, resume: bool) -> None:
        path = os.path.abspath(path)
        resume = resume and path in _origins and os.path.exists(path)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if resume else os.O_TRUNC), 0o666)
        if not resume:
            _origins[path] = time.time()
            about = {
                "format": FORMAT,
                "start_time_since_epoch_in_micros": int(_origins[path] * 1e6),
            }
            header = {"name": "roundel", "ph": "M", "pid": 0, "args": about}
            os.write(self._fd, b"[\n" + json.dumps(header).encode() + _END)
        self._origin = _origins[path]
        self._end = os.fstat(self._fd).st_size - len(_END)

    def append(self, events: Iterable[Event], shift: float = 0.0) -> None:
        """Times are in seconds since the epoch, on a clock that is `shift` behind this one."""
        lines = []
        for event in events:
            if "ts" in event:
                event["ts"] = round((event["ts"] + shift - self._origin) * 1e6, 1)
            if "dur" in event:
                event["dur"] = round(event["dur"] * 1e6, 1)
            lines.append(",\n" + json.dumps(event))
        if data := "".join(lines).encode():
            os.pwrite(self._fd, data + _END, self._end)
            self._end += len(data)

    def close(self) -> None:
        os.close(self._fd)
