"""Slurm's notation for lists of hosts."""

import itertools
import math
import re

MAX_HOSTS = 2**16

_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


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
