"""Sends each bucket as soon as backward has made its last gradient."""

from torch import Tensor

from roundel._training import internals
from roundel._training.exchange import Exchange
from roundel._training.plan import Bucket
from roundel._training.reduction import Reduction


class Countdown:
    """For one backward pass. Buckets that hold one of `repeated` are left to its end.

    It needs to hear only of the parameters in `awaited`, and of the next one while it has a `full`
    bucket.
    """

    def __init__(self, reduction: Reduction, repeated: set[int]) -> None:
        self._reduction = reduction
        self.awaited: dict[int, tuple[set[int], Exchange, Bucket]] = {}
        self.full: tuple[Exchange, Bucket] | None = None
        self._stream: tuple[int, int] | None = None
        for exchange in reduction.exchanges:
            for bucket in exchange.plan.early_buckets:
                if repeated.isdisjoint(bucket.unfrozen):
                    entry = set(bucket.unfrozen), exchange, bucket
                    self.awaited.update(dict.fromkeys(bucket.unfrozen, entry))

    def arrive(self, parameter: Tensor) -> None:
        device = parameter.get_device()
        if self._stream != (stream := (device, 0 if device < 0 else internals.raw_stream(device))):
            if self._stream:  # Only the end of backward orders one stream after another.
                self.awaited, self.full = {}, None
            self._stream = stream
        if full := self.full:
            self.full = None
            self._reduction.send_early(*full)
        if entry := self.awaited.pop(key := id(parameter), None):
            entry[0].remove(key)
            if entry[0]:
                return
            if internals.has_other_hooks(parameter):  # They must find the gradient in its place.
                self.full = entry[1:]
            else:
                self._reduction.send_early(*entry[1:])
