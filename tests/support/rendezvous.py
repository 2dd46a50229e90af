"""Starts ranks as other launchers do: by their commands, or by their variables."""

import os
import re
import subprocess

from tests.support import programs
from tests.support.launcher import ROOT

PROGRAM = ("-m", "tests.support.programs")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def start(command, **env):
    env = os.environ | AS_ROOT | {"OMP_NUM_THREADS": "1"} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes)


def finish(*processes):
    try:
        return "".join(process.communicate(timeout=240)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()


def oks(*processes):
    output = finish(*processes)
    assert [process.returncode for process in processes] == [0] * len(processes), output
    return sorted(re.findall(r"\bok (.*)", output))


def become(everyone, rank):
    for name in [name for name in os.environ if name.startswith("ROUNDEL_")]:
        del os.environ[name]
    os.environ.update(everyone[rank])


def by_hand(size, host):
    common = {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": "29500"}
    return [common | {"RANK": str(rank)} for rank in range(size)]


def lives():
    return (*programs.three_lives(), programs.listening())
