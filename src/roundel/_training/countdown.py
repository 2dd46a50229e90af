"""Sends each bucket as soon as backward has made its last gradient."""

from torch import Tensor

from roundel._training import internals
from roundel._training.exchange import Exchange
from roundel._training.plan import Bucket
from roundel._training.reduction import Reduction


class Countdown:
    """For one backward pass. Buckets that hold one of `repeated` are left to its end."""

    def __init__(self, reduction: Reduction, repeated: set[int]) -> None:
        self._reduction = reduction
        self._awaited: dict[int, tuple[set[int], Exchange, Bucket]] = {}
        self._full: tuple[Exchange, Bucket] | None = None
        self._stream: tuple[int, int] | None = None
        for exchange in reduction.exchanges:
            for bucket in exchange.plan.buckets:
                if repeated.isdisjoint(bucket.unfrozen):
                    entry = set(bucket.unfrozen), exchange, bucket
                    self._awaited.update(dict.fromkeys(bucket.unfrozen, entry))

    def arrive(self, parameter: Tensor) -> None:
        if self._stream != (stream := internals.stream_of(parameter)):
            if self._stream:  # Only the end of backward orders one stream after another.
                self._awaited, self._full = {}, None
            self._stream = stream
        if full := self._full:
            self._full = None
            self._reduction.send_early(*full)
        if entry := self._awaited.pop(key := id(parameter), None):
            entry[0].remove(key)
            if entry[0]:
                return
            if internals.has_other_hooks(parameter):  # They must find the gradient in its place.
                self._full = entry[1:]
            else:
                self._reduction.send_early(*entry[1:])
