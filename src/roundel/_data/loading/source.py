"""What map-style data sets and streams have in common: options, progress and passes."""

import abc
import dataclasses
import hashlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from roundel._collectives.process_set import ProcessSet
from roundel._data.loading.workers import Workers
from roundel._errors import MismatchError, by_rank


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a loader has come. `batches` and `samples` count within the epoch."""

    epoch: int = 0
    batches: int = 0
    samples: int = 0
    """Of all ranks together, so it means the same on any number of them."""
    finished: bool = False
    streams: Any = None
    """Where this rank's streams stand: a `streams.Places`."""

    def next_epoch(self) -> "Progress":
        return Progress(self.epoch + 1, streams=self.streams)

    def resumable(self) -> "Progress":
        """The point from which a run that stopped here goes on."""
        return self.next_epoch() if self.finished else self


class Step(NamedTuple):
    batch: Any
    weight: float
    progress: Progress


@dataclasses.dataclass(frozen=True)
class Batching:
    batched: bool
    """False for `batch_size=None`, with which each sample is a rank's whole batch."""
    batch_size: int | None
    global_batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]

    def total(self, ranks: int) -> int:
        """The size of a full global batch."""
        return self.global_batch_size or (self.batch_size or 1) * ranks

    def collate(self, samples: list[Any]) -> Any:
        return self.collate_fn(samples if self.batched else samples[0])


class Source(abc.ABC):
    """Makes the passes over one data set."""

    def __init__(self, batching: Batching, process_set: ProcessSet) -> None:
        self.batching, self.process_set = batching, process_set

    @abc.abstractmethod
    def reader(self) -> Callable[[Any], Any]:
        """The function that turns a task into a batch. Each worker gets a copy."""

    @abc.abstractmethod
    def steps(self, workers: Workers, seed: int, start: Progress) -> Iterator[Step]:
        """The rest of the epoch of `start`. All ranks get equally many steps.

        A last step that has no batch, and whose progress is `finished`, may say where it ended.
        """

    @abc.abstractmethod
    def length(self) -> int:
        """The number of steps in a whole epoch."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What must be the same in a run that goes on in mid-epoch."""

    def check_can_go_on(self, described: str, streams: Any) -> None:
        """Raise ValueError unless this source can finish the epoch that a saved one began."""
        if described != self.describe():
            raise ValueError(
                f'DataLoader: the state is from the middle of an epoch over "{described}", but '
                f'this loader has "{self.describe()}". Resume with the same data, or leave the '
                "loader's state out and choose an epoch with set_epoch()."
            )

    def require_same(self, settings: dict[int, dict[str, Any]], advice: str) -> None:
        """`settings` has each rank's values, by name."""
        for name in next(iter(settings.values())):
            values = {rank: own.get(name) for rank, own in settings.items()}
            if len(set(values.values())) > 1:
                raise MismatchError(
                    f"DataLoader: {name} differs across ranks.\n{by_rank(values)}\n{advice}"
                )


class _ByValue(pickle.Pickler):
    """A tensor's usual pickle holds its address."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.contiguous().view(-1).view(torch.uint8).numpy(force=True).tobytes()
        return None


def fingerprint(samples: list[Any]) -> int:
    """A 56-bit hash of their values, or 0 if they cannot be pickled."""
    try:
        _ByValue(pickled := io.BytesIO()).dump(samples)
    except Exception:  # Only the collated batch has to be picklable.
        return 0
    return int.from_bytes(hashlib.blake2b(pickled.getbuffer(), digest_size=7).digest())
