"""The small allreduce that follows the buckets, and gives all ranks the same facts about a pass.

Every number in it is a count or a part of a sum, so the zeros of a rank in join() change nothing.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from roundel._collectives.handle import Handle
from roundel._collectives.persistent import PersistentOperation
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.start import Context

_DIGIT = 2**20  # Its square, summed over a million ranks, fits in 63 bits.
_FIELDS = 14  # Two counts, and four numbers for each of the three values that are compared.


class Mark(enum.IntEnum):
    """Each parameter has one word, with a 20-bit count of ranks for each of these."""

    MISSING = 1  # Its bucket carries zeros for it.
    SPARSE = _DIGIT
    LATE = _DIGIT**2  # More arrived after its bucket had left.

    def count(self, word: int) -> int:
        return word // self % _DIGIT


class Report(NamedTuple):
    """What one rank says."""

    alarmed: bool = False  # It has more to tell, such as a gradient that is not finite.
    optimizers: int = 0  # Stands for the set of those that it is reducing for at once.
    steps: int = 0
    fingerprint: int = 0  # Of its replica, or zero if no check is due.


class Totals(NamedTuple):
    """What all the ranks have said."""

    active: int  # Ranks that are not in join().
    alarmed: bool
    optimizers_agree: bool
    steps_agree: bool
    replicas_agree: bool
    marks: dict[int, int]  # The words that are not zero, by the parameter's index.


class Summary:
    def __init__(self, name: str, process_set: ProcessSet, parameters: int) -> None:
        self._words = np.zeros(_FIELDS + parameters, np.int64)
        self._tensors = [torch.from_numpy(self._words)]
        self._operation = PersistentOperation.allreduce(
            self._tensors, name, process_set, "sum", under_join="active"
        )
        self._handle: Handle[Any]

    def start(self, report: Report, marks: Mapping[int, int], context: Context) -> None:
        fields = [1, report.alarmed]
        for value in report[1:]:
            # N numbers are all equal just if the square of their sum is N times their squares'.
            low, high = value % _DIGIT, value // _DIGIT % _DIGIT
            fields += low, low**2, high, high**2
        self._words[:_FIELDS], self._words[_FIELDS:] = fields, 0
        if marks:
            self._words[_FIELDS:][list(marks)] = list(marks.values())
        self._handle = self._operation.start(self._tensors, context, blocking=True)

    def wait(self) -> Totals:
        self._handle.wait()
        active, alarms, *sums = self._words[:_FIELDS].tolist()
        agree = []
        for low, low_squares, high, high_squares in sums[:4], sums[4:8], sums[8:]:
            agree.append(low**2 == active * low_squares and high**2 == active * high_squares)
        (marked,) = (words := self._words[_FIELDS:]).nonzero()
        marks = dict(zip(marked.tolist(), words[marked].tolist(), strict=True))
        return Totals(active, alarms > 0, agree[0], agree[1], agree[2], marks)
