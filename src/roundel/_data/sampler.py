"""A sampler that gives every sample to exactly one rank."""

import operator
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._transport.tensor_list import span_of


class ShardSampler(Sampler[int]):
    """Gives each index of `dataset` to exactly one rank: nothing is repeated or dropped.

    Every rank must pass a data set of the same length and the same `seed`. Shares differ by one
    sample at most, and may be empty. Unshuffled, they are consecutive, so that `allgather` of the
    ranks' predictions is in the data set's order. The sampler never communicates.

    With `shuffle`, `set_epoch` deals the samples out afresh. Without that call, each rank keeps
    its share and goes through it in a new order on every pass. So ranks cannot fall out of step,
    even if one of them makes a pass more than the others.

    Args:
        dataset: Anything that has a length.
        shuffle: Whether to deal the samples out in a random order, which follows from `seed`.
        process_set: The ranks that share the data set.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = False,
        seed: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"ShardSampler needs a data set with a length, and {type(dataset).__name__} has "
                "none. Give a stream to roundel.DataLoader instead."
            )
        self._dataset = dataset
        self._shuffle = shuffle
        self._seed = at_least(0, seed, "ShardSampler: seed")
        self._process_set = process_set
        self._epoch = self._passes = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass a function of `seed` and `epoch`. Call it on every rank or on none."""
        self._epoch, self._passes = at_least(0, epoch, "ShardSampler: epoch"), 0

    def __len__(self) -> int:
        return len(self._share())

    def __iter__(self) -> Iterator[int]:
        share = self._share()
        if not self._shuffle:
            yield from share
            return
        order = shuffled(len(self._dataset), self._seed, self._epoch)
        own = order[share.start : share.stop]
        if self._passes:
            _random(self._seed, self._epoch, self._passes, share.start).shuffle(own)
        self._passes += 1
        yield from map(int, own)

    def _share(self) -> range:
        """Worked out at each use, since an elastic job changes size."""
        engine = self._process_set._require("ShardSampler")
        return span_of(len(self._dataset), engine.position, engine.size)


def shuffled(length: int, seed: int, epoch: int) -> np.ndarray:
    """The indices of a data set, in this epoch's order."""
    return _random(seed, epoch).permutation(length)


def _random(*seeds: int) -> np.random.RandomState:
    # Unlike Generator's, RandomState's results are the same in every release of NumPy.
    return np.random.RandomState(np.random.PCG64(seeds))


def at_least(least: int, value: Any, what: str) -> int:
    """`value` as an integer. `what` names it in errors."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r:.80}.") from None
    if number < least:
        rule = f"be {least} or more" if least else "not be negative"
        raise ValueError(f"{what} must {rule}, but is {number}.")
    return number
