"""The ssh command that starts an agent on another host."""

import math
import shlex
import shutil
import subprocess
import sys

from roundel._launch.options import LaunchError, Options


def command(host: str, options: Options, patience: float, source_bytes: int) -> list[str]:
    """It runs the first `source_bytes` of its stdin, and ends after `patience` silent seconds.

    Nothing about the job is on it: commands and variables follow through stdin, where no shell
    reads them and `ps` does not show them.
    """
    if not shutil.which("ssh"):
        raise LaunchError(f"Cannot start ranks on {host}: ssh is not installed here.")
    ssh = ["ssh", "-T", "-o", "ServerAliveCountMax=3"]
    ssh += ["-o", f"ServerAliveInterval={math.ceil(min(patience, 2**20) / 3)}"]
    ssh += flags(host, options)
    script = 'test -x "$0" && exec "$0" "$@"; exec python3 "$@"'
    bootstrap = f"import sys; exec(sys.stdin.buffer.read({source_bytes}))"
    remote = ["exec", "sh", "-c", script, sys.executable, "-I", "-S", "-c", bootstrap]
    return [*ssh, "--", host, shlex.join(remote)]


def flags(host: str, options: Options) -> list[str]:
    """How to log in, with nobody there to answer a question."""
    words = ["-o", "BatchMode=yes"]
    words += ["-p", str(options.ssh_port)] if options.ssh_port else []
    words += ["-i", options.ssh_identity_file] if options.ssh_identity_file else []
    return words + (["-o", "StrictHostKeyChecking=accept-new"] if _would_ask(host) else [])


def _would_ask(host: str) -> bool:
    """Whether the user has no rule of their own for the keys of new hosts."""
    try:
        shown = subprocess.run(
            ["ssh", "-G", "--", host], stdin=subprocess.DEVNULL, capture_output=True, timeout=5
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"stricthostkeychecking ask" in shown.stdout
