"""Reads host lists and host files, and places ranks on their slots."""

import ipaddress
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import charset_normalizer

from roundel._launch.options import UsageError
from roundel._rendezvous import slurm

MAX_RANKS = 2**16
MAX_FILE_BYTES = 2**22

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^,;])+")  # A comma inside brackets is Slurm's.
_COUNT_KEYS = ("slots", "slot", "cpu", "count")
_LIMIT_KEYS = ("max_slots", "max-slots")
_IGNORED_KEYS = ("ifhn", "binding")  # MPICH's.
_FORMS = "Write HOST, HOST:SLOTS or HOST slots=SLOTS."


class Place(NamedTuple):
    """The fields are the variables that a rank is given."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    hostname: str


def place(hosts: Mapping[str, int], ranks: int | None) -> list[Place]:
    """Fill one host after another. Without `hosts`, every rank is on this one."""
    if ranks is None and not hosts:
        raise UsageError("Say how many ranks to start with -np, or where with -H.")
    size = sum(hosts.values()) if ranks is None else ranks
    if not 1 <= size <= MAX_RANKS:
        raise UsageError(f"A job has from 1 to {MAX_RANKS} ranks, not {size}.")
    hosts = hosts or {"localhost": size}
    if size > sum(hosts.values()):
        raise UsageError(
            f"{size} ranks do not fit in the {sum(hosts.values())} slots of the hosts. "
            "Lower -np, or give more slots as HOST:SLOTS."
        )
    places: list[Place] = []
    crossing: Counter[int] = Counter()
    for host, slots in hosts.items():
        count = min(slots, size - len(places))
        for local in range(count):
            places.append(Place(len(places), size, local, count, crossing[local], 0, host))
            crossing[local] += 1
    return [p._replace(cross_size=crossing[p.local_rank]) for p in places]


def from_arguments(hosts: str | None, hostfile: str | None) -> dict[str, int]:
    if hosts is not None and hostfile is not None:
        raise UsageError("Give either hosts or a host file, not both.")
    if hostfile is not None:
        return parse(read_text(hostfile, "host file"), hostfile)
    return {} if hosts is None else parse(hosts, "the host list")


def read_text(path: str, what: str) -> str:
    """A small file that a person wrote, in whichever encoding their editor chose."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"The {what} {path} is larger than {MAX_FILE_BYTES >> 20} MB.")
    # Host lists look like no language, so the text is not judged by how natural it reads.
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, chunk_size=1, preemptive_behaviour=False
    )
    return str(readings.best())


def parse(text: str, source: str, default_slots: int = 1, empty_ok: bool = False) -> dict[str, int]:
    """Slots by host, in order of first appearance. A host that is repeated adds up."""
    hosts: Counter[str] = Counter()
    total = 0
    lines = re.split(r"\r\n?|\n", text.replace("\ufeff", "").rstrip("\x1a"))
    for number, line in enumerate(lines, 1):
        try:
            for host, slots in _parse_line(line.partition("#")[0], default_slots):
                hosts[host] += slots
                if (total := total + max(slots, 1)) > MAX_RANKS:
                    raise ValueError(f"a job has {MAX_RANKS} slots at most.")
        except ValueError as error:
            where = source if source == "the host list" else f"{source}, line {number}"
            raise UsageError(f"In {where}: {error}") from None
    if not +hosts and not empty_ok:
        raise UsageError(f"There is no host with a slot in {source}. {_FORMS}")
    return dict(+hosts)


def _parse_line(line: str, default_slots: int) -> Iterator[tuple[str, int]]:
    line = " ".join(line.split())
    line = re.sub(r" ?= ?", "=", re.sub(r" ?: ?(?=\d+(?:[ ,;]|$))", ":", line))
    for entry in _ENTRY.findall(line):
        groups: list[list[str]] = []
        for word in entry.split():
            if groups and ("=" in word or word.isdigit()):
                groups[-1].append(word)
            else:
                groups.append([word])
        # Words of prose would pass for host names, so only counted hosts may share an entry.
        if len(groups) > 1 and not all(len(group) > 1 or ":" in group[0] for group in groups):
            raise ValueError(f"cannot read {_quote(entry.strip())}. {_FORMS}")
        for first, *rest in groups:
            yield from _parse_host(first, rest, default_slots)


def _parse_host(first: str, words: list[str], default_slots: int) -> Iterator[tuple[str, int]]:
    names, count = _split(first)
    counts, limits, user = [] if count is None else [count], [], ""
    for word in words:
        key, _, value = word.rpartition("=")
        if not key or key.lower() in _COUNT_KEYS:
            counts.append(value)
        elif key.lower() in _LIMIT_KEYS:
            limits.append(value)
        elif key.lower() in ("user", "username") and _NAME.fullmatch(value):
            user = value + "@"
        elif key.lower() not in _IGNORED_KEYS:
            raise ValueError(f"cannot read {_quote(word)}. {_FORMS}")
    if len(counts) > 1:
        raise ValueError(f"{_quote(first)} has more than one slot count.")
    slots = next(iter(counts + limits), str(default_slots))
    if not re.fullmatch(r"[0-9]{1,9}", slots):
        raise ValueError(f"the slots of {names[0]} must be a whole number, not {_quote(slots)}.")
    for name in names:
        yield user + name, int(slots)


def _split(word: str) -> tuple[list[str], str | None]:
    """The hosts that `word` names, and what follows its colon."""
    bracketed = re.fullmatch(r"\[([^\]]*)\](?::(.*))?", word)
    try:
        address = ipaddress.IPv6Address(bracketed[1] if bracketed else word)
        return [str(address)], bracketed and bracketed[2]
    except ValueError:
        pattern, colon, count = word.partition(":")
    names = slurm.expand(pattern) if len(pattern) <= 2**16 else [pattern]
    if not names or not all(
        len(name) <= 255 and _NAME.fullmatch(name) and not name.isdigit() for name in names
    ):
        raise ValueError(f"{_quote(pattern or word)} is not a host name. {_FORMS}")
    return names, count if colon else None


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")
