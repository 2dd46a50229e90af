"""The real `roundel` and `horovodrun` commands, in a process that need not import PyTorch again."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil

import tests.support.ranks  # noqa: F401  It sets up the fork server.

ROOT = Path(__file__).parents[2]
_ENTRIES = {
    "roundel": ("roundel._cli.main", "main"),
    "horovodrun": ("horovod.runner.launch", "run_commandline"),
}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _main(words, folder, environment, files, host):
    if host:
        host.enter()
    os.setpgid(0, 0)  # As a shell's job, without which SIGTSTP might be ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for fd, path in enumerate(files):
        os.dup2(os.open(path, (os.O_WRONLY | os.O_APPEND if fd else os.O_RDONLY) | os.O_NOCTTY), fd)
    module, name = _ENTRIES[words[0]]
    sys.exit(getattr(importlib.import_module(module), name)(words[1:]))


class Launcher:
    """Runs `words` in `folder`, on `host` if one is given. Output goes to files unless told."""

    def __init__(self, words, folder, *, env=None, host=None, stdin=None, stdout=None, stderr=None):
        self._stdout, self._stderr = folder / "launcher.out", folder / "launcher.err"
        for path in (self._stdout, self._stderr):
            path.write_text("")
        files = [stdin or os.devnull, stdout or self._stdout, stderr or self._stderr]
        own = ("ROUNDEL_", "HOROVOD_", "OMP_NUM_THREADS")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(own)}
        environment |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"} | (env or {})
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_main, args=[list(map(str, words)), folder, environment, files, host]
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return self._stdout.read_bytes().decode(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_bytes().decode(errors="replace")

    def wait_for(self, text, count=1):
        """Wait until `text` has appeared `count` times on stdout."""
        wait_until(lambda: self.stdout.count(text) >= count or not self._process.is_alive(), 240)
        assert self.stdout.count(text) >= count, self.stdout + self.stderr

    def tree(self):
        return [process.pid for process in psutil.Process(self.pid).children(recursive=True)]

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=240):
        self._process.join(timeout)
        assert self._process.exitcode is not None, self.stdout + self.stderr
        return self._process.exitcode

    def succeed(self):
        """The lines of stdout, sorted, once the job has ended well."""
        assert self.wait() == 0, self.stdout + self.stderr
        return sorted(self.stdout.splitlines())

    def kill(self):
        with contextlib.suppress(ValueError):
            self._process.kill()
            self._process.join()
