"""Polls the user's script for the hosts that an elastic job may use now."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import Self

from roundel._launch import hosts
from roundel._launch.commands import runnable
from roundel._launch.options import LaunchError, UsageError

_EVERY = 1.0
_PATIENCE = 60.0


class Discovery:
    """`offered` is the latest good answer. A bad first one is an error; later, a warning."""

    def __init__(self, script: str, default_slots: int, warn: Callable[[str], None]) -> None:
        self._script = script
        self._default_slots = default_slots
        self._warn = warn
        self._stopped = threading.Event()
        self.offered = self._ask()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._poll, name="roundel-discovery", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _poll(self) -> None:
        complaint = ""
        while not self._stopped.wait(_EVERY):
            try:
                self.offered, complaint = self._ask(), ""
            except LaunchError as error:
                if complaint != str(error) and not self._stopped.is_set():
                    self._warn(f"{(complaint := str(error))} The hosts stay as they were.")

    def _ask(self) -> dict[str, int]:
        # A file is run as it is, whatever its name holds. Anything else is a shell command.
        is_file = os.path.isfile(self._script)
        command = runnable(
            [os.path.abspath(self._script)] if is_file else ["sh", "-c", self._script]
        )
        what = f"discovery script {self._script}"
        with tempfile.NamedTemporaryFile() as output:
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True
                )
            except OSError as error:
                raise UsageError(
                    f"Cannot run the {what}: {error.strerror}. It must be executable, and have "
                    "Unix line ends."
                ) from None
            try:
                self._await(process, output.fileno(), what)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            text = hosts.read_text(output.name, "discovered host list")
        return hosts.parse(text, f"the output of the {what}", self._default_slots, empty_ok=True)

    def _await(self, process: "subprocess.Popen[bytes]", output: int, what: str) -> None:
        for _ in range(int(_PATIENCE / 0.1)):
            if os.fstat(output).st_size > hosts.MAX_FILE_BYTES:
                raise UsageError(f"The {what} prints more than {hosts.MAX_FILE_BYTES >> 20} MB.")
            with contextlib.suppress(subprocess.TimeoutExpired):
                if status := process.wait(0.1):
                    raise UsageError(f"The {what} exited with status {status}.")
                return
            if self._stopped.is_set():
                break
        raise UsageError(f"The {what} did not finish within {_PATIENCE:g} s.")
