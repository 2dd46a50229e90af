"""The launcher's end of one host's agent, which is a child process or lies behind ssh."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

from roundel._exits import describe_exit
from roundel._launch.options import Options
from roundel._launch.remote import agent, ssh
from roundel._rendezvous import addresses

Event = dict[str, Any]


class Connection:
    """`hear(connection, event, data)` is called on a thread. The last event is "closed"."""

    def __init__(
        self,
        host: str,
        options: Options,
        peer_timeout: float,
        hear: Callable[["Connection", Event, bytes], None],
    ) -> None:
        self.host = host
        self.local = addresses.is_this_host(host)
        self.hello: Event = {}  # The host's `machine` name, `cores`, free `port` and ssh `route`.
        self.stdin: int | None = None  # The launcher's, as a descriptor of the agent.
        self._hear = hear
        self._errors: collections.deque[str] = collections.deque(maxlen=8)
        self._groups: dict[str, int] = {}
        if self.local:
            source, command = b"", [sys.executable, "-I", "-S", agent.__file__]
            with contextlib.suppress(OSError):
                self.stdin = os.dup(0)
        else:
            source = Path(agent.__file__).read_bytes()
            command = ssh.command(host, options, peer_timeout, len(source))
        # In a session of its own, so that the terminal's signals reach the launcher alone.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[] if self.stdin is None else [self.stdin],
            start_new_session=True,
        )
        if self.stdin is not None:
            os.close(self.stdin)
        self._orders = cast(IO[bytes], self._process.stdin)
        self._reader = threading.Thread(target=self._read, name="roundel-host", daemon=True)
        self._reader.start()
        self._write(source)

    def order(self, do: str, **arguments: Any) -> None:
        """Call the agent's method `do`. If the agent is gone, "closed" will say so."""
        self._write(json.dumps({"do": do, **arguments}).encode() + b"\n")

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._orders.write(data)
            self._orders.flush()

    def _read(self) -> None:
        listener = threading.Thread(target=self._read_errors, daemon=True)
        listener.start()
        with cast(IO[bytes], self._process.stdout) as events, contextlib.suppress(ValueError):
            while (line := events.readline(2**16)) and not line.endswith(agent.GREETING):
                pass
            for event in map(json.loads, events):
                if event["event"] == "started":
                    self._groups[event["worker"]] = event["pid"]
                elif event["event"] == "exit":
                    self._groups.pop(event["worker"], None)
                self._hear(self, event, events.read(event["size"]))
        self.hang_up()
        code = self._process.wait()
        for group in self._groups.values() if self.local else ():  # The agent itself was killed.
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        listener.join(1)
        said = "\n  ".join(self._errors.copy())
        text = said or f"{'its agent' if self.local else 'ssh'} {describe_exit(code)}"
        self._hear(self, {"event": "closed", "text": text}, b"")

    def _read_errors(self) -> None:
        with cast(IO[bytes], self._process.stderr) as errors:
            while line := errors.readline(1000):
                text = line.decode(errors="replace").strip()
                if text and not text.startswith("Warning: Permanently added"):
                    self._errors.append(text)

    def hang_up(self) -> None:
        """Have the agent end everything that it started, and exit."""
        with contextlib.suppress(OSError):
            self._orders.close()

    def finish(self, timeout: float) -> None:
        """After `hang_up`, wait for the agent's last output."""
        self._reader.join(timeout if self.hello or self.local else 0)
        if not self.local:
            self._process.kill()
            self._process.wait()
