"""Passes over a stream, which PyTorch calls an `IterableDataset`.

No rank knows how long its stream is, so before each step the ranks exchange the sizes of their
batches. That gives the weights, and tells all of them together when the epoch ends.
"""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from roundel._collectives.objects import broadcast_object, gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.start import allgather
from roundel._data.loading.seeding import seeds_for
from roundel._data.loading.source import Batching, Progress, Source, Step
from roundel._data.loading.stream_reader import Opening, Place, Read, StreamReader
from roundel._data.loading.workers import Workers
from roundel._log import log
from roundel._rendezvous import membership
from roundel._transport.tensor_list import span_of

_DRY = -1


@dataclasses.dataclass(frozen=True)
class Places:
    """Where each reader of a rank stands."""

    owner: str
    """The rank and the workers to whom these places apply."""
    readers: tuple[Place, ...]
    turn: int = 0
    """The reader whose batch comes next."""

    def after(self, reader: int, place: Place) -> "Places":
        readers = (*self.readers[:reader], place, *self.readers[reader + 1 :])
        return Places(self.owner, readers, (reader + 1) % len(readers))

    def at_end(self, epoch: int) -> "Places":
        """A stream that `stop="first"` has cut short begins the next epoch from its start."""
        return Places(self.owner, tuple(p if p.ended else Place(epoch) for p in self.readers))

    def to_dict(self) -> dict[str, Any]:
        readers = [vars(p) | {"state": p.state and [pickle.loads(p.state)]} for p in self.readers]
        return {"owner": self.owner, "readers": readers, "turn": self.turn}

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "Places":
        readers = [
            Place(**place | {"state": place["state"] and pickle.dumps(place["state"][0])})
            for place in saved["readers"]
        ]
        return Places(saved["owner"], tuple(readers), saved["turn"])


class StreamSource(Source):
    """With `split`, all ranks have the same stream, and each keeps its part of every batch."""

    def __init__(
        self,
        reader: StreamReader,
        batching: Batching,
        process_set: ProcessSet,
        *,
        num_workers: int,
        stop: str,
        split: bool,
    ) -> None:
        super().__init__(batching, process_set)
        self._reader, self._num_workers = reader, num_workers
        self._stop, self._split = stop, split
        self._warned: set[str] = set()

    def reader(self) -> Callable[[Any], Any]:
        return self._reader

    def length(self) -> int:
        raise TypeError(
            "A DataLoader over a stream has no len(): the ranks learn the number of steps only "
            "when their streams end."
        )

    def describe(self) -> str:
        return "one stream for all ranks" if self._split else "a stream on each rank"

    def _owner(self) -> str:
        """Saved places are of use only to a loader for which this is the same."""
        workers = f"num_workers={self._num_workers}"
        if self._split:
            return workers
        return f"rank {self.process_set.rank()} of {self.process_set.size()} with {workers}"

    def check_can_go_on(self, described: str, streams: Places) -> None:
        super().check_can_go_on(described, streams)
        # An elastic job cannot be started again as it was, so its next pass repeats the epoch.
        if not membership.current() and streams.owner != self._owner():
            raise ValueError(
                f"DataLoader: the state is from the middle of a stream ({streams.owner}), but this "
                f"is {self._owner()}. Resume with the same numbers of ranks and workers, and give "
                "each rank its own state. With split_stream=True, the number of ranks may change."
            )

    def steps(self, workers: Workers, seed: int, start: Progress) -> Iterator[Step]:
        done = self._agree_on_start(seed, start)
        reads = self._reads(workers, seed, done)
        ranks, size = self.process_set.ranks or [], self.process_set.size()
        marks: set[int] = set()
        for read, places in reads:
            counts = self._exchange(read, marks)
            if max(counts) == _DRY or (self._stop == "first" and _DRY in counts):
                end = dataclasses.replace(done, finished=True, streams=places.at_end(done.epoch))
                yield Step(None, 0.0, end)
                return
            batch, total = read.batch, sum(count for count in counts if count > 0)
            if min(counts) <= 0:
                lender = next(rank for rank, count in zip(ranks, counts, strict=True) if count > 0)
                filler = broadcast_object(
                    batch, lender, name="DataLoader filler", process_set=self.process_set
                )
                batch = batch if read.samples else filler
            done = Progress(done.epoch, done.batches + 1, done.samples + total, streams=places)
            yield Step(batch, (read.samples or 0) * size / total, done)

    def _agree_on_start(self, seed: int, start: Progress) -> Progress:
        size = self.process_set.size()
        settings = {
            "the data set": self.describe(),
            "stop": self._stop,
            "the number of batches done": start.batches,
            "global_batch_size": self.batching.global_batch_size,
        }
        if self._split:
            settings |= {
                "the global batch size": self.batching.total(size),
                "num_workers": self._num_workers,
                "the seed": seed,
            }
        own = start.streams is not None and start.streams.owner == self._owner()
        everyone = gather_objects((settings, own), "DataLoader pass", self.process_set)
        self.require_same(
            {rank: theirs for rank, (theirs, _) in everyone.items()},
            "Give every rank the same options, and make the same passes on all.",
        )
        if not self._split and self.batching.total(size) < size:
            raise ValueError(
                f"DataLoader: global_batch_size={self.batching.total(size)} is less than the "
                f"{size} ranks, so some streams would never be read. Make it larger."
            )
        if all(own for _, own in everyone.values()):
            return start
        if start.batches and self.process_set.rank() == 0:
            log.warning(
                "DataLoader: the ranks have changed, and each has a stream of its own, so epoch %d "
                "begins again. With split_stream=True it would go on where it was.",
                start.epoch,
            )
        readers = (Place(start.epoch),) * max(self._num_workers, 1)
        return Progress(start.epoch, streams=Places(self._owner(), readers))

    def _reads(self, workers: Workers, seed: int, start: Progress) -> Iterator[tuple[Read, Places]]:
        """This rank's batches from its readers in turn, and then "ended" for ever."""
        rank, size = self.process_set.rank(), self.process_set.size()
        count, keep = self.batching.total(size), (rank, size)
        if not self._split:
            count, keep = len(span_of(count, rank, size)), (0, 1)
        places, key = start.streams, (seed, 0 if self._split else rank)
        openings = [
            Opening(start.epoch, place, (*key, reader), count, keep)
            for reader, place in enumerate(places.readers)
        ]
        waiting = [False] * places.turn if start.batches else []
        tasks = itertools.chain(openings, waiting, itertools.repeat(True))
        if self._num_workers:
            # Hugging Face's copies of a stream share their epoch, and set it by adding the
            # difference. Two workers that did so at once would add it twice.
            self._reader.set_epoch(start.epoch)
        results = workers.run(tasks, seeds_for(*key, start.epoch)[0])
        live = set(range(len(openings)))
        for reader, read in zip(itertools.cycle(range(len(openings))), results):
            if read is None:
                continue
            places = places.after(reader, read.place)
            if read.samples is None:
                live.discard(reader)
            else:
                yield read, places
            if not live:
                break
        yield from itertools.repeat((read, places))

    def _exchange(self, read: Read, marks: set[int]) -> list[int]:
        """Each rank's number of samples. `marks` has the fingerprints of earlier first batches."""
        own = np.array([[_DRY if read.samples is None else read.samples, read.fingerprint]])
        (table,), _ = allgather(
            [own], name="DataLoader step", process_set=self.process_set, blocking=True
        ).wait()
        counts, theirs = table.T.tolist()
        if read.fingerprint in marks:
            self._warn(
                "two workers began with the same samples, so each sample is probably read more "
                "than once. Divide the stream by torch.utils.data.get_worker_info()."
            )
        marks.update(filter(None, [read.fingerprint]))
        if all(theirs) and len(theirs) > 1 and self.process_set.rank() == 0:
            if self._split and len(set(theirs)) > 1:
                self._warn(
                    "the ranks' streams began with different samples, so split_stream=True "
                    "probably drops most of them. Leave it out if each rank has its own stream."
                )
            elif not self._split and len(set(theirs)) < len(theirs):
                self._warn(
                    "several ranks' streams began with the same samples, so each sample is "
                    "probably counted more than once. Pass split_stream=True, or give each rank "
                    "its own part, as datasets.distributed.split_dataset_by_node does."
                )
        return list(counts)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("DataLoader: %s", text)
