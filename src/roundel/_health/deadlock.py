"""Decides from the ranks' reports whether a stall is a deadlock.

A rank reports when its operations have stopped moving, and withdraws the report when they move.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypedDict

from roundel._engine.request import JOIN_KEY
from roundel._errors import by_rank


class GroupReport(TypedDict):
    ranks: list[list[int]]  # As from `as_ranges`, so that a report does not grow with the job.
    settled: int
    pending: list[int]


class Report(TypedDict):
    groups: dict[str, GroupReport]  # By number, for each group of this rank.
    blocked: bool  # No thread is left that could submit.
    waits: list[str]  # What each blocked thread waits for, and the user's line.


def as_ranges(ranks: Iterable[int]) -> list[list[int]]:
    """The start, step and length of each evenly spaced run of `ranks`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = rank - runs[-1][0], 2
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([rank, 1, 1])
    return runs


def members(group: GroupReport) -> list[int]:
    return [start + step * i for start, step, length in group["ranks"] for i in range(length)]


def absentees(
    reports: Mapping[int, Report], number: str, group: GroupReport, key: int
) -> list[int]:
    """The members of `group` that have neither submitted `key` nor joined, as far as is known."""

    def present(rank: int) -> bool:
        theirs = reports[rank]["groups"].get(number) if rank in reports else None
        return theirs is not None and (key in theirs["pending"] or JOIN_KEY in theirs["pending"])

    return [rank for rank in members(group) if not present(rank)]


def find_deadlock(reports: Mapping[int, Report], size: int, gone: Collection[int]) -> str | None:
    """Describe the deadlock, if the reports prove one.

    They were written at different times, but prove it all the same if the members of each group
    had settled equally many operations: the first rank to move on would need an operation that
    all members have submitted, and that would show in every one of their reports.
    """
    if len(reports) + len(gone) < size:
        return None
    living = [rank for rank in range(size) if rank not in gone]
    if not all(rank in reports and reports[rank]["blocked"] for rank in living):
        return None
    groups: dict[str, list[GroupReport]] = {}
    for rank in living:
        for number, group in reports[rank]["groups"].items():
            groups.setdefault(number, []).append(group)
    for number, views in groups.items():
        if not (keys := {key for view in views for key in view["pending"]}):
            continue
        # A member that reports nothing of the group has not begun to open it, or has left it.
        ranks = members(views[0])
        counts = {view["settled"] for view in views} | ({0} if len(views) < len(ranks) else set())
        if len(counts) > 1 or not set(gone).isdisjoint(ranks):
            return None
        if not all(absentees(reports, number, views[0], key) for key in keys):
            return None
    waits = by_rank({rank: "; ".join(reports[rank]["waits"]) for rank in living})
    advice = "call join() after the loop."
    if re.search(r'"optimizer \d', waits):
        advice += (
            "\nIf a rank waits in a backward() that is not part of training, as in an evaluation, "
            "put it inside `with optimizer.no_sync():`."
        )
    return (
        f"every rank waits, and no operation has all the ranks that it needs.\n{waits}\n"
        f"Make the same calls on every rank. If ranks have different numbers of batches, {advice}"
    )
