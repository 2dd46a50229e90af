"""Makes a command that a user typed fit to start without a shell."""

import contextlib
import shutil
import sys
from collections.abc import Sequence


def runnable(command: Sequence[str]) -> list[str]:
    """`command`, behind the program that must run it if the kernel cannot do so by itself."""
    first = command[0]
    if "=" in first and first.partition("=")[0].isidentifier():
        return ["env", *command]
    path, start = shutil.which(first), b""
    with contextlib.suppress(OSError), open(path or "", "rb") as file:
        start = file.read(4)
    if start.startswith((b"#!", b"\x7fELF")):
        return list(command)
    if first.endswith(".py"):
        return [sys.executable, path or first, *command[1:]]
    # A shell runs a text file that has no #! line itself, and refuses any other.
    shell = "bash" if shutil.which("bash") else "sh"
    return [shell, "-c", 'exec "$0" "$@"', *command] if path else list(command)
