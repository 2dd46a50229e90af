"""Merges the workers' output into tagged lines, keeping progress bars and prompts alive."""

import codecs
import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, TextIO

from roundel._launch.options import Options, UsageError

STREAMS = ("stdout", "stderr")
ALL = "all"  # The label of a worker that speaks for every rank, and tags its own lines.

_PIECE = re.compile(rb"\r*[^\r\n]*\r*\n|\r*[^\r\n]+")
# What takes the cursor back or wipes the line has to come before the tag.
_REWIND = re.compile(rb"(?:\r|\x1b\[\d*[AFK]|\x1b\[\?25[hl])*")
_LONGEST = 2**20  # An unfinished line is held back up to this size, ...
_HOLD = {True: 0.1, False: 2.0}  # ... and for this long, on a terminal and elsewhere.
_TAIL = 2**14


class _Line:
    """The last line of a terminal or file, which stdout and stderr may share."""

    def __init__(self) -> None:
        self.owner: Source | None = None  # Who has left it unfinished.
        self.redrawn = False


class _Sink:
    def __init__(self, file: TextIO, line: _Line, on_broken: Callable[[], None]) -> None:
        self.line = line
        self.terminal = file.isatty()
        self._file = file
        self._on_broken = on_broken
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def columns(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return (os.get_terminal_size(self._file.fileno()).columns or 80) * self.terminal
        return None

    def write(self, data: bytes) -> None:
        try:
            if self._file in (sys.__stdout__, sys.__stderr__):
                # Past Python's buffer, whose lock a blocked thread would hold at exit.
                view = memoryview(data)
                while view:
                    try:
                        view = view[os.write(self._file.fileno(), view) :]
                    except BlockingIOError:
                        time.sleep(0.01)
            else:  # A notebook, say.
                self._file.write(self._decoder.decode(data))
                self._file.flush()
        except BrokenPipeError:
            self._on_broken()
        except (OSError, ValueError):  # A full disk or a closed terminal is no reason to stop.
            pass


class Source:
    """One stream of one worker."""

    def __init__(self, sink: _Sink, tag: str, timestamps: bool, copy: IO[bytes] | None) -> None:
        self.tail = b""
        self._sink = sink
        self._tag = tag
        self._timestamps = timestamps
        self._copy = copy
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
        if self._copy:
            with contextlib.suppress(OSError):
                self._copy.write(data)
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

    def close(self) -> None:
        self.flush(overdue_only=False)
        if self._copy:
            self._copy.close()
            self._copy = None

    def _show(self, data: bytes) -> None:
        line, prefix, parts = self._sink.line, self._prefix(), []
        for piece in _PIECE.findall(data):
            blank = not piece.strip(b"\r\n")
            redraw = piece.startswith(b"\r") and not blank
            if line.owner is None and _REWIND.fullmatch(piece):  # It begins no line.
                parts.append(piece)
                continue
            if line.owner is not self:
                if blank and self._mid_line:  # Another writer has ended that line already.
                    self._mid_line = False
                    continue
                if line.owner:
                    in_place = redraw and line.redrawn and self._sink.terminal
                    parts.append(b"\r\x1b[K" if in_place else b"\n")
            if redraw or line.owner is not self:
                at = match.end() if (match := _REWIND.match(piece)) and not blank else 0
                piece = piece[:at] + prefix + piece[at:]
                line.redrawn = redraw
            parts.append(piece)
            self._mid_line = not piece.endswith(b"\n")
            line.owner = self if self._mid_line else None
        if parts:
            self._sink.write(b"".join(parts))


class Console:
    """Any thread may feed it. `on_broken` is called when the reader of a pipe has gone."""

    def __init__(self, options: Options, on_broken: Callable[[], None]) -> None:
        self._options = options
        for file in (sys.stdout, sys.stderr):
            file.flush()
        first = _Line()
        self._sinks = {
            "stdout": _Sink(sys.stdout, first, on_broken),
            "stderr": _Sink(sys.stderr, first if _same_file() else _Line(), on_broken),
        }
        self._own = Source(self._sinks["stderr"], "roundel: ", options.timestamps, None)
        self._sources: dict[str, dict[str, Source]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._flush, name="roundel-output", daemon=True)
        self._thread.start()

    def add(self, worker: str, label: str, digits: int = 1) -> dict[str, int | None]:
        """Expect a worker's output, tagged with `label`. Returns each stream's terminal width."""
        options, sources = self._options, {}
        plain = label == ALL or (options.plain_rank_0 and label == "0")
        for stream in STREAMS:
            tag = "" if plain else options.tag.format(rank=label, stream=stream)
            copy = self._open_copy(label.zfill(digits), stream)
            sources[stream] = Source(self._sinks[stream], tag, options.timestamps, copy)
        self._sources = self._sources | {worker: sources}
        return {stream: source.columns() for stream, source in sources.items()}

    def _open_copy(self, label: str, stream: str) -> IO[bytes] | None:
        if self._options.output_directory is None:
            return None
        folder = Path(self._options.output_directory, f"rank.{label}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return (folder / stream).open("wb", buffering=0)
        except OSError as error:
            raise UsageError(f"Cannot write output to {folder}: {error.strerror}.") from None

    def feed(self, worker: str, stream: str, data: bytes) -> None:
        with self._lock:
            self._sources[worker][stream].feed(data)

    def retire(self, worker: str) -> str:
        """Show the rest of a worker's output, and return the end of its stderr."""
        with self._lock:
            for source in self._sources[worker].values():
                source.close()
            return self._sources[worker]["stderr"].tail.decode(errors="replace")

    def say(self, text: str) -> None:
        """Print a line of the launcher's own, unless the output is blocked."""
        if self._lock.acquire(timeout=1):
            try:
                self._own.feed(text.encode(errors="replace") + b"\n")
            finally:
                self._lock.release()

    def _flush(self) -> None:
        while not self._closed.wait(0.1):
            with self._lock:
                for sources in self._sources.values():
                    for source in sources.values():
                        source.flush(overdue_only=True)
        with self._lock:
            for sources in self._sources.values():
                for source in sources.values():
                    source.close()
            for sink in (self._sinks["stderr"], self._sinks["stdout"]):
                if sink.line.owner and (sink.terminal or sink.line is self._sinks["stderr"].line):
                    sink.line.owner = None
                    sink.write(b"\n")

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2)


def _same_file() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False
