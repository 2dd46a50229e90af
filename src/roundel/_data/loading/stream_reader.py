"""Reads one copy of a stream, and says after each batch how to get back to that place.

A rank has one reader in each worker, or one of its own if it has no workers.
"""

import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from roundel._data.loading.seeding import seed_globals
from roundel._data.loading.source import Batching, fingerprint
from roundel._transport.tensor_list import span_of


@dataclasses.dataclass(frozen=True)
class Place:
    """To get here, load `state` if there is one, and then read and drop `skip` samples."""

    epoch: int
    read: int = 0
    """The samples before this place in the epoch."""
    state: bytes | None = None
    """The stream's `state_dict()`, pickled so that later reads cannot change it."""
    skip: int = 0
    ended: bool = False


class Opening(NamedTuple):
    """A reader's first task of a pass."""

    epoch: int
    place: Place
    """It may be where an earlier epoch stopped."""
    seed: tuple[int, ...]
    samples: int
    """How many to read for each batch."""
    keep: tuple[int, int]
    """Of so many parts of those samples, which one the batch holds: (part, parts)."""


class Read(NamedTuple):
    batch: Any
    samples: int | None
    """How many the batch holds. None if the stream has ended."""
    place: Place
    fingerprint: int = 0
    """Of the samples, if they are the first of the epoch."""


class StreamReader:
    """With `lasting`, this copy of the stream serves every epoch, and may remember the last."""

    def __init__(self, stream: Any, batching: Batching, *, stateful: bool, lasting: bool) -> None:
        self._stream, self._batching = stream, batching
        self._stateful, self._lasting = stateful, lasting
        self._opened: int | None = None  # The latest epoch.
        self._unread_state: bytes | None = None

    def __call__(self, task: Opening | bool) -> Read | None:
        """Open the stream, read a batch if `task` is true, or else let a turn go by."""
        if isinstance(task, Opening):
            self._reads = self._pass(task)
            return None
        return next(self._reads) if task else None

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def _pass(self, opening: Opening) -> Iterator[Read]:
        place = self._prepare(opening)
        samples = self._samples(place, opening.seed)
        while not place.ended:
            taken = list(itertools.islice(samples, opening.samples))
            mark = 0 if place.read else fingerprint(taken)
            place = self._after(place, len(taken), ended=len(taken) < opening.samples)
            if taken and not (place.ended and self._batching.drop_last):
                share = span_of(len(taken), *opening.keep)
                own = taken[share.start : share.stop]
                yield Read(self._batching.collate(own) if own else None, len(own), place, mark)
        yield from itertools.repeat(Read(None, None, place))

    def _after(self, place: Place, count: int, *, ended: bool) -> Place:
        # A stream that has ended may have reset its state, so the one before that is kept.
        if self._stateful and not ended:
            return Place(place.epoch, place.read + count, self._state())
        return Place(place.epoch, place.read + count, place.state, place.skip + count, ended)

    def _prepare(self, opening: Opening) -> Place:
        """Bring the stream to where an unbroken run would have it, and return the place to open."""
        place, previous, self._opened = opening.place, self._opened, opening.epoch
        if self._stateful and self._lasting:
            if previous is None:
                self._unread_state = self._state()
                if place.epoch < opening.epoch and place.state:
                    self._finish_earlier_epoch(place, opening.seed)
            elif previous >= opening.epoch or place == Place(place.epoch):
                self._load(self._unread_state)  # The epoch is read again, or was cut short.
        if place.epoch != opening.epoch:
            return Place(opening.epoch)
        return dataclasses.replace(place, ended=False)  # The stream has to see its end again.

    def _finish_earlier_epoch(self, place: Place, seed: tuple[int, ...]) -> None:
        """A stream that is not told the epoch may count epochs itself, or read on across them."""
        if not hasattr(self._stream, "set_epoch"):
            samples = self._samples(place, seed)
            if place.ended:
                next(samples, None)

    def _samples(self, place: Place, seed: tuple[int, ...]) -> Iterator[Any]:
        """The samples from `place` on."""
        self.set_epoch(place.epoch)
        self._load(place.state)
        samples = _seeded(self._stream, (*seed, place.epoch), place.read - place.skip)
        if (found := sum(1 for _ in itertools.islice(samples, place.skip))) < place.skip:
            raise ValueError(
                f"DataLoader: the stream ended after {place.read - place.skip + found} samples, "
                f"but the saved run had read {place.read}. Resume with the same data."
            )
        return samples

    def _state(self) -> bytes:
        return pickle.dumps(self._stream.state_dict())

    def _load(self, state: bytes | None) -> None:
        if state is not None:
            self._stream.load_state_dict(pickle.loads(state))


def _seeded(stream: Any, key: tuple[int, ...], first: int) -> Iterator[Any]:
    seed_globals(*key, first)
    for following, sample in enumerate(stream, first + 1):
        yield sample
        seed_globals(*key, following)


def has_exact_state(stream: Any) -> bool:
    """Whether the stream's own `state_dict` can be trusted to lose no sample."""
    return hasattr(stream, "state_dict") and not _shuffles(getattr(stream, "_ex_iterable", None))


def _shuffles(stage: Any) -> bool:
    """The state of a Hugging Face stream leaves out the samples in its shuffle buffers."""
    if stage is None:
        return False
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_shuffles, inner))
