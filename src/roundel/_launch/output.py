"""Merges the workers' output into tagged lines, keeping progress bars and prompts alive."""

import codecs
import contextlib
import errno
import math
import os
import queue
import re
import select
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from io import FileIO
from pathlib import Path
from typing import TextIO

from roundel._launch.options import Options, UsageError

ALL = "all"  # The label of a worker that speaks for every rank, and tags its own lines.

_PIECE = re.compile(rb"\r*[^\r\n]*\r*\n|\r*[^\r\n]+")
# What takes the cursor back or wipes the line has to come before the tag.
_REWIND = re.compile(rb"(?:\r|\x1b\[\d*[AFK]|\x1b\[\?25[hl])*")
_LONGEST = 2**20  # An unfinished line is held back up to this size, ...
_HOLD = {True: 0.1, False: 2.0}  # ... and for this long, on a terminal and elsewhere.
_TAIL = 2**14  # This much of a stream's end is kept, to show why a worker failed.
_MOMENT = 0.25  # In this time, a reader that has not paused takes the last of the output.


def _write_all(fd: int, data: bytes) -> None:
    """Past Python's buffer, whose lock a blocked thread would hold at exit."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


class _Sink:
    """The launcher's stdout or stderr. A thread writes, so that a paused reader blocks no other."""

    def __init__(self, file: TextIO, on_error: Callable[[OSError], None]) -> None:
        self.terminal = file.isatty()
        self.owner: Source | None = None  # Who has left the last line unfinished.
        self.redrawn = False  # Whether that line is a progress bar.
        self.limit = math.inf  # Output that would wait behind more bytes than this is dropped.
        self._file = file
        self._on_error = on_error
        self._chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._accepted = self._written = 0
        self._busy_since = math.inf
        self._thread = threading.Thread(target=self._deliver, name="roundel-output", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._accepted - self._written

    def columns(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return (os.get_terminal_size(self._file.fileno()).columns or 80) * self.terminal
        return None

    def write(self, data: bytes) -> None:
        if self.backlog < self.limit:
            self._accepted += len(data)
            self._chunks.put(data)

    def close(self, keep_waiting: Callable[[], bool]) -> None:
        self._chunks.put(None)
        self._thread.join(0 if time.monotonic() - self._busy_since > _MOMENT else _MOMENT)
        while self._thread.is_alive() and keep_waiting():
            self._thread.join(0.05)

    def _deliver(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for data in iter(self._chunks.get, None):
            self._busy_since = time.monotonic()
            try:
                if self._file in (sys.__stdout__, sys.__stderr__):
                    _write_all(self._file.fileno(), data)
                else:  # A notebook, say.
                    with contextlib.suppress(ValueError):  # It has been closed.
                        print(decoder.decode(data), end="", file=self._file, flush=True)
            except OSError as error:
                self._on_error(error)
            self._written += len(data)
            self._busy_since = math.inf


def print_error(text: str, timeout: float) -> None:
    """Print a line to stderr, unless its reader pauses for longer than `timeout`."""
    sink, deadline = _Sink(sys.stderr, lambda _: None), time.monotonic() + timeout
    sink.write(text.encode(errors="backslashreplace") + b"\n")
    sink.close(lambda: time.monotonic() < deadline)


class Source:
    """One stream of one worker."""

    def __init__(self, sink: _Sink, tag: str, timestamps: bool) -> None:
        self.tail = b""
        self._sink = sink
        self._tag = tag
        self._timestamps = timestamps
        self._held = b""
        self._held_since = 0.0
        self._mid_line = False

    def _prefix(self) -> bytes:
        return ((time.strftime("%F %T ") if self._timestamps else "") + self._tag).encode()

    def columns(self) -> int | None:
        """The width that is left beside the tag, if the output goes to a terminal."""
        width = self._sink.columns()
        return max(width - len(self._prefix()), 20) if width else None

    def feed(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL:]
        data = self._held + data
        # A final \r waits for what follows, since it may be half of \r\n.
        body = data.rstrip(b"\r")
        start = body.rfind(b"\n") + 1
        ready = len(body) if b"\r" in data[start:] or len(body) - start > _LONGEST else start
        if ready or not self._held:
            self._held_since = time.monotonic()
        self._held = data[ready:] if ready < len(body) else data[ready : ready + 1]
        self._show(data[:ready])

    def flush(self, *, overdue_only: bool) -> None:
        due = time.monotonic() - self._held_since > _HOLD[self._sink.terminal]
        if self._held != b"\r" and (due or not overdue_only):
            held, self._held = self._held, b""
            self._show(held)

    def _show(self, data: bytes) -> None:
        sink, prefix, parts = self._sink, self._prefix(), []
        for piece in _PIECE.findall(data):
            blank = not piece.strip(b"\r\n")
            redraw = piece.startswith(b"\r") and not blank
            if sink.owner is None and _REWIND.fullmatch(piece):  # It begins no line.
                parts.append(piece)
                continue
            if sink.owner is not self:
                if blank and self._mid_line:  # Another writer has ended that line already.
                    self._mid_line = False
                    continue
                if sink.owner:
                    in_place = redraw and sink.redrawn and sink.terminal
                    parts.append(b"\r\x1b[K" if in_place else b"\n")
            if redraw or sink.owner is not self:
                at = match.end() if (match := _REWIND.match(piece)) and not blank else 0
                piece = piece[:at] + prefix + piece[at:]
                sink.redrawn = redraw
            parts.append(piece)
            self._mid_line = not piece.endswith(b"\n")
            sink.owner = self if self._mid_line else None
        if parts:
            sink.write(b"".join(parts))


class Console:
    """Any thread may feed it, and none waits for the reader. The caller watches `backlog`.

    `on_broken` is called when the reader of a pipe has gone.
    """

    def __init__(self, options: Options, on_broken: Callable[[], None]) -> None:
        self._options = options
        self._on_broken = on_broken
        self._broken = self._warned = False
        for file in (sys.stdout, sys.stderr):
            file.flush()
        out = _Sink(sys.stdout, partial(self._on_error, "stdout"))
        err = out if _same_file() else _Sink(sys.stderr, partial(self._on_error, "stderr"))
        self._sinks = {"stdout": out, "stderr": err}
        self._own = Source(err, "roundel: ", options.timestamps)
        self._sources: dict[tuple[str, str], Source] = {}  # By worker and stream.
        self._logs: dict[tuple[str, str], FileIO] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._show_overdue, name="roundel-prompts", daemon=True).start()

    @property
    def backlog(self) -> int:
        """The bytes that wait for the slower of the two readers."""
        return max(sink.backlog for sink in self._sinks.values())

    def limit_backlog(self, size: int) -> None:
        for sink in self._sinks.values():
            sink.limit = size

    def add(self, worker: str, label: str, digits: int = 1) -> dict[str, int | None]:
        """Expect a worker's output, tagged with `label`. Returns each stream's terminal width."""
        options = self._options
        plain = label == ALL or (options.plain_rank_0 and label == "0")
        with self._lock:
            for stream, sink in self._sinks.items():
                tag = "" if plain else options.tag.format(rank=label, stream=stream)
                self._sources[worker, stream] = Source(sink, tag, options.timestamps)
        if (folder := options.output_directory) is not None:
            for stream in self._sinks:
                self._open_log(worker, Path(folder, f"rank.{label.zfill(digits)}", stream))
        return {stream: self._sources[worker, stream].columns() for stream in self._sinks}

    def _open_log(self, worker: str, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._logs[worker, path.name] = FileIO(path, "w")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(f"Cannot write output to {path}: {error.strerror}.") from None
            self._on_error(path, error)

    def feed(self, worker: str, stream: str, data: bytes) -> None:
        with self._lock:
            self._sources[worker, stream].feed(data)
        if log := self._logs.get((worker, stream)):
            try:
                _write_all(log.fileno(), data)
            except OSError as error:
                self._on_error(log.name, error)

    def retire(self, worker: str) -> str:
        """Show the rest of a worker's output, and return the end of its stderr."""
        with self._lock:
            for stream in self._sinks:
                self._sources[worker, stream].flush(overdue_only=False)
                if log := self._logs.pop((worker, stream), None):
                    try:
                        log.close()
                    except OSError as error:  # NFS may report a full disk only now.
                        self._on_error(log.name, error)
            return self._sources[worker, "stderr"].tail.decode(errors="replace")

    def say(self, text: str) -> None:
        """Print a line of the launcher's own."""
        with self._lock:
            self._own.feed(text.encode(errors="replace") + b"\n")

    def _on_error(self, where: object, error: OSError) -> None:
        """A full disk or a closed terminal is no reason to stop. Later writes are tried again."""
        with self._lock:
            if isinstance(error, BrokenPipeError) and where in self._sinks:
                if not self._broken:
                    self._broken = True
                    self._on_broken()
            elif not self._warned:
                self._warned = True
                self.say(f"Cannot write to {where}, so output is being lost: {error.strerror}.")

    def _show_overdue(self) -> None:
        while not self._closed.wait(0.1):
            with self._lock:
                for source in self._sources.values():
                    source.flush(overdue_only=True)

    def close(self, keep_waiting: Callable[[], bool] = lambda: True) -> None:
        """Show all that is left, for as long as the reader takes or `keep_waiting()` allows."""
        self._closed.set()
        sinks = dict.fromkeys(self._sinks.values())  # Stderr is last: it may warn of stdout.
        with self._lock:
            for worker in dict.fromkeys(worker for worker, _ in self._sources):
                self.retire(worker)
            for sink in sinks:
                if sink.owner and (sink.terminal or sink is self._sinks["stderr"]):
                    sink.owner = None
                    sink.write(b"\n")
        for sink in sinks:
            sink.close(keep_waiting)


def _same_file() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False
