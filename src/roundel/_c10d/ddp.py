"""Follows DDP's backward passes by their buckets, for the timeline and the slow-rank warning."""

from collections.abc import Callable

from torch import Tensor

from roundel._engine.engine import Engine
from roundel._health.monitoring.steps import Phase
from roundel._health.watchdog import Watchdog
from roundel._training import internals


class DdpSteps:
    """A step ends with a backward pass that reduces buckets. The optimizer is never seen."""

    def __init__(self, watchdog: Watchdog, engine: Engine) -> None:
        self._tracer = watchdog.tracer
        self._timer = watchdog.monitoring.timer(engine)
        self._pass: Callable[[], object] | None = None  # Gives None once the pass is over.
        self._buckets = 0

    def before_bucket(self, bucket: Tensor) -> None:
        if not (self._pass and self._pass()):
            self._pass, self._buckets = internals.after_backward(self._end_pass), 0
            self._timer.gpu = bucket.device if bucket.is_cuda else None
        if self._tracer.recording:
            self._tracer.name_next(f"DDP bucket {self._buckets}", self._timer.steps)
        self._buckets += 1

    def _end_pass(self) -> None:
        self._timer.marks.append((Phase.WAITING, self._timer.read()))
        internals.before_backward_returns(self._timer.step)  # After DDP's callback, which waits.
