"""Slurm's notation for lists of hosts, and which of its processes are ranks."""

import contextlib
import itertools
import math
import os
import re
import sys
from collections.abc import Mapping

import psutil

MAX_HOSTS = 2**16

_SPECIAL_STEPS = re.compile(r"-\d+|42949672[89]\d")  # The batch, extern and interactive steps.
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def runs_alone(env: Mapping[str, str]) -> bool:
    """Whether srun did not start this process together with peers.

    A command in a batch script or in the shell of `srun --pty` is alone, but may have all the
    variables of task 0. Whatever that shell starts inherits SLURM_PTY_PORT, srun's tasks too. So
    only the task's own process can tell.
    """
    if env.get("SLURM_PROCID", "0") != "0":
        return False
    if "SLURM_STEP_ID" not in env or _SPECIAL_STEPS.fullmatch(env["SLURM_STEP_ID"]):
        return True
    with contextlib.suppress(KeyError, ValueError, OSError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        if "SLURM_PTY_PORT" in env and task.terminal():
            # An interactive shell gives each command a process group. Python's prompt has `ps1`.
            return os.getpgid(task.pid) != os.getpgrp() or hasattr(sys, "ps1")
        # The parent calls itself "slurmstepd: [7.batch]", but may be hidden from other users.
        title = " ".join((task.parent() or task).cmdline())
        return ".batch]" in title or "/slurm_script" in title
    return False


def expand(hostlist: str) -> list[str]:
    """Turn "gpu[08-10],login" into gpu08, gpu09, gpu10 and login. A bad list is a ValueError."""
    names: list[str] = []
    for item in _ITEM.findall(hostlist):
        parts = _BRACKETS.split(item)
        ranges = [[_range(text) for text in part.split(",")] for part in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in part) for part in ranges)
        if len(names) + count > MAX_HOSTS or sum(map(len, parts[::2])) + len(ranges) > 255:
            raise ValueError(f"{item[:60]!r} names too many hosts, or too long a one.")
        choices = [[part] for part in parts]
        choices[1::2] = [
            [str(n).zfill(w) for numbers, w in part for n in numbers] for part in ranges
        ]
        names += map("".join, itertools.product(*choices))
    return names


def _range(text: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(f"{text[:60]!r} is not a range of hosts, such as 01-04.")
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])
