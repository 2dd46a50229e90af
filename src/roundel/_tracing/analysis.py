"""What a timeline says: exposed communication, the slow rank and the costly tensors."""

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from roundel._tracing.tracefile import FORMAT, Event

MAX_LINE_BYTES = 64 * 2**20
_ROUNDING_US = 1.0

_Wait = tuple[float, float, str]  # Its start, its end, and the name of the operation.


@dataclass
class RankSummary:
    rank: int
    elapsed_ms: float
    exposed_ms: float  # Some thread was blocked in Roundel: ...
    waiting_ms: float  # ... until the last rank had arrived, ...
    moving_ms: float  # ... and from then on.
    last_to_arrive: int  # Operations for which the others waited for this rank, ...
    kept_waiting_ms: float  # ... and for how long.


@dataclass
class TensorSummary:
    name: str
    calls: int = 0
    bytes: int = 0
    transfer_ms: float = 0.0


@dataclass
class Summary:
    steps: int  # Of an optimizer; zero if none ran.
    ranks: list[RankSummary]
    tensors: list[TensorSummary]  # The costliest first.


def _events(path: Path) -> Iterator[Event]:
    """One event to a line. A last line that a crash cut short is dropped."""
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(MAX_LINE_BYTES), b"")
        try:
            bracket, header = next(lines), json.loads(next(lines).strip().rstrip(b","))
            version = header["args"]["format"] if bracket.strip().endswith(b"[") else None
        except (StopIteration, ValueError, LookupError, TypeError, RecursionError):
            version = None
        if not isinstance(version, int):
            raise ValueError(
                f"{path} is not a Roundel timeline. Make one with --timeline-filename."
            )
        if version > FORMAT:
            raise ValueError(f"{path} has format {version}, which needs a later Roundel.")
        for number, line in enumerate(lines, 3):
            try:
                if line.strip() not in (b"]", b""):
                    yield json.loads(line.strip().rstrip(b","))
            except (ValueError, RecursionError):
                if file.read(8).strip(b"\r\n]"):
                    raise ValueError(f"{path}, line {number}: not a trace event.") from None


def _covered(spans: list[tuple[float, float]]) -> float:
    total, reach = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reach), 0)
        reach = max(reach, end)
    return total


def _until_all_arrived(
    waits: list[_Wait], ends: dict[str, list[tuple[float, str]]], complete: dict[str, float]
) -> list[tuple[float, float]]:
    """The part of each of a rank's waits that came before the last rank's arrival.

    `ends` has the end and the round of the rank's operations, by name, and `complete` the time of
    the last submission to each round. A wait is for the last operation of its name to end in it.
    """
    for operations in ends.values():
        operations.sort()
    spans = []
    for start, end, name in waits:
        if index := bisect.bisect(ends[name], end + _ROUNDING_US, key=lambda pair: pair[0]):
            spans.append((start, min(end, complete[ends[name][index - 1][1]])))
    return spans


def summarise(path: Path) -> Summary:
    """Raises ValueError if the file is not a timeline, or has no operations."""
    waits: dict[int, list[_Wait]] = defaultdict(list)
    ends: dict[int, dict[str, list[tuple[float, str]]]] = defaultdict(lambda: defaultdict(list))
    complete: dict[str, float] = defaultdict(lambda: float("-inf"))
    extent: dict[int, tuple[float, float]] = {}
    arrivals: dict[str, dict[int, float]] = defaultdict(dict)
    tensors: dict[str, TensorSummary] = {}
    steps: dict[str, set[object]] = defaultdict(set)
    try:
        for event in _events(path):
            if event["ph"] != "X":
                continue
            rank, start, about = event["pid"], event["ts"], event["args"]
            end = start + event["dur"]
            first, last = extent.get(rank, (start, end))
            extent[rank] = min(first, start), max(last, end)
            if event["name"] == "WAIT":
                waits[rank].append((start, end, str(about.get("for"))))
            if "id" not in about:
                continue
            arrivals[about["id"]][rank] = start
            round_ = about["id"].rpartition("/")[0]
            complete[round_] = max(start, complete[round_])
            ends[rank][event["name"]].append((end, round_))
            if len(arrivals[about["id"]]) > 1:  # An operation's cost is counted once.
                continue
            if "step" in about["context"]:
                steps[event["name"]].add(about["context"]["step"])
            for name, size in (about.get("tensors") or {event["name"]: about["bytes"]}).items():
                entry = tensors.setdefault(name, TensorSummary(name))
                entry.calls += 1
                entry.bytes += size
                share = size / about["bytes"] if about["bytes"] else 1
                entry.transfer_ms += about["transfer_us"] * share / 1000
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} has an event that Roundel did not write ({error!r}).") from None
    if not arrivals:
        raise ValueError(f"{path} has no operations in it.")

    latest: Counter[int] = Counter()
    delays: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for times in arrivals.values():
        if len(times) > 1:
            *_, second, slowest = sorted(times, key=times.__getitem__)
            latest[slowest] += 1
            delays[slowest].append((times[second], times[slowest]))
    ranks = []
    for rank, (start, end) in sorted(extent.items()):
        exposed = _covered([wait[:2] for wait in waits[rank]]) / 1000
        waiting = _covered(_until_all_arrived(waits[rank], ends[rank], complete)) / 1000
        elapsed, kept = (end - start) / 1000, _covered(delays[rank]) / 1000
        ranks.append(
            RankSummary(rank, elapsed, exposed, waiting, exposed - waiting, latest[rank], kept)
        )
    costliest = sorted(tensors.values(), key=lambda entry: -entry.transfer_ms)
    return Summary(max(map(len, steps.values()), default=0), ranks, costliest)
