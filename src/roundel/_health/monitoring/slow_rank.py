"""Decides from the ranks' step times whether one of them is steadily slower than the rest.

All ranks' steps take equally long, since they wait for each other. What differs is their own
time: the part of a step that is not spent waiting. A window is a run of steps that were timed.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from roundel._errors import name_ranks

LOOKBACKS = (4, 16)  # Numbers of windows. The longer one finds a slow rank in a noisy job.
_LEAST_EXCESS = 0.06  # Of a typical rank's own time.
_LEAST_COST = 0.02  # Of a step.
_LEAST_SECONDS = 2e-4  # Caches and the cores' clocks make smaller differences than this.
# A rank that waits loses its caches to other processes, which can cost it this share of the wait.
_COLD_SHARE, _MOST_COLD_SECONDS = 0.2, 1e-3
_STANDARD_ERRORS = 5
_SHORT_STEP = 0.01  # A few windows of such steps last about a second, as a core's slow spell may.
_FIRST_WINDOWS = 5  # Those of a job's first 200 steps.
_OWN = attrgetter("own")
_PHASES = (
    "before backward (loading data, or the forward pass)",
    "in backward",
    "after backward (clipping, or the optimizer's step)",
)


class Step(NamedTuple):
    """Times in seconds. The first three add up to the rank's own time."""

    before: float
    backward: float  # It is zero if the beginning of backward could not be seen.
    after: float
    whole: float
    doubt: float = 0.0  # The own time may be wrong by this much, either way.

    @property
    def own(self) -> float:
        return self.before + self.backward + self.after


class Window(NamedTuple):
    usual: Step
    own: float  # That of the usual step, ...
    error: float  # ... and its standard error.


class Slow(NamedTuple):
    rank: int
    step: Step
    typical: Step  # That of the median rank.
    others: list[int]  # Ranks that are nearly as slow.


def _mean(steps: Sequence[Step]) -> Step:
    return Step(*(sum(column) / len(steps) for column in zip(*steps, strict=True)))


def summarise(steps: Sequence[Step]) -> Window:
    """Only the faster half counts, since logging, saving and noise only ever add time."""
    faster = sorted(steps, key=_OWN)[: (len(steps) + 1) // 2]
    own = (usual := _mean(faster)).own
    deviation = math.sqrt(sum((step.own - own) ** 2 for step in faster) / len(faster))
    # For normal noise, half a sample has 0.55 of its deviation, and its mean 1.2 of its error.
    return Window(usual, own, deviation * 1.2 / 0.55 / math.sqrt(len(steps)))


def find_slow_rank(history: Mapping[int, Sequence[Window]]) -> Slow | None:
    """`history` has each rank's latest windows, the newest last.

    Short steps need the longer lookback, unless the rank has been slow since the job began.
    """
    known = min(map(len, history.values()))
    for count in LOOKBACKS:
        if count <= known and (slow := _compare({r: w[-count:] for r, w in history.items()})):
            brief = count < max(LOOKBACKS) and slow.step.whole < _SHORT_STEP
            if not brief or known <= _FIRST_WINDOWS:
                return slow
    return None


def _compare(history: Mapping[int, Sequence[Window]]) -> Slow | None:
    """Compare the slowest rank, which sets the job's pace, with the median one."""
    own = {rank: sum(map(_OWN, each)) / len(each) for rank, each in history.items()}
    order = sorted(own, key=own.__getitem__)
    slowest, median = order[-1], order[(len(order) - 1) // 2]
    if own[slowest] - own[median] < max(_LEAST_EXCESS * own[median], _LEAST_SECONDS):
        return None
    step, typical = (_mean([w.usual for w in history[rank]]) for rank in (slowest, median))
    excess = step.own - typical.own - step.doubt - typical.doubt
    cold = min(_COLD_SHARE * (step.whole - step.own), _MOST_COLD_SECONDS)
    if excess < max(_LEAST_EXCESS * typical.own, _LEAST_COST * step.whole, cold):
        return None
    pairs = list(zip(history[slowest], history[median], strict=True))
    error = math.sqrt(sum(a.error**2 + b.error**2 for a, b in pairs)) / len(pairs)
    lapses = sum(a.own - b.own < excess / 3 for a, b in pairs)
    if excess < _STANDARD_ERRORS * error or lapses > len(pairs) // 5:
        return None
    others = [rank for rank in order[:-1] if own[rank] - typical.own > 0.6 * excess]
    return Slow(slowest, step, typical, sorted(others))


def describe(slow: Slow, host: str) -> str:
    step, typical = slow.step, slow.typical
    excess = step.own - typical.own
    text = (
        f"rank {slow.rank} on {host} is slow, which costs the job {excess / step.whole:.0%} of its "
        f"time. Its own work takes {step.own * 1e3:.1f} ms a step, and a typical rank's "
        f"{typical.own * 1e3:.1f} ms."
    )
    if step.backward:
        extra = zip(_PHASES, step, typical, strict=False)
        parts = [f"{(a - b) * 1e3:.1f} ms {where}" for where, a, b in extra if a - b > excess / 4]
        text += f" It loses {' and '.join(parts)}."
    if slow.others:
        text += f" Nearly as slow: {name_ranks(slow.others)}."
    return f"{text}\nCheck its data, its device and its host. `roundel top` shows every rank."
