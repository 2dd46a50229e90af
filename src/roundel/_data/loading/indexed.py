"""Passes over a map-style data set.

Every rank works out the same order of indices, cuts it into global batches, and reads its own
consecutive part of each. So no rank has to ask another what comes next.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._data.loading.seeding import keeping_globals, seed_globals, seeds_for
from roundel._data.loading.source import Batching, Progress, Source, Step, fingerprint
from roundel._data.loading.workers import Workers
from roundel._data.sampler import shuffled
from roundel._transport.tensor_list import span_of

_DRAWN_AT_ONCE = 1024
_ADVICE = (
    "Give every rank the whole data set and the same options, and make the same passes on all. "
    "A sampler must give the order for all ranks together: the loader divides it."
)


class _Task(NamedTuple):
    indices: list[Any]
    seed: int
    place: int
    """Of the first index, in the epoch's order."""
    weight: float
    progress: Progress


class IndexedSource(Source):
    def __init__(
        self,
        dataset: Any,
        batching: Batching,
        process_set: ProcessSet,
        *,
        shuffle: bool,
        sampler: Any,
        batch_sampler: Any,
    ) -> None:
        super().__init__(batching, process_set)
        self._dataset, self._shuffle = dataset, shuffle
        self._sampler, self._batch_sampler = sampler, batch_sampler
        self._order = dataset if sampler is None else sampler  # Its length is the epoch's.

    def reader(self) -> Callable[[Any], Any]:
        return functools.partial(_read, self._dataset, self.batching)

    def length(self) -> int:
        if self._batch_sampler is not None:
            return len(self._batch_sampler)
        return self._steps_for(len(self._order))

    def _steps_for(self, samples: int) -> int:
        total = self.batching.total(self.process_set.size())
        return samples // total if self.batching.drop_last else -(-samples // total)

    def describe(self) -> str:
        order = "shuffled" if self._shuffle else "in order"
        if self._sampler is not None or self._batch_sampler is not None:
            order = "from a batch_sampler" if self._sampler is None else "from a sampler"
        count = f"{len(self._dataset)} " if isinstance(self._dataset, Sized) else ""
        return f"{count}samples, {order}"

    def steps(self, workers: Workers, seed: int, start: Progress) -> Iterator[Step]:
        if self._batch_sampler is None and isinstance(self._order, Sized):
            # The batch size may have changed, and the last step must still be number `length()`.
            left = self._steps_for(max(len(self._order) - start.samples, 0))
            start = dataclasses.replace(start, batches=self.length() - left)
        batches = self._global_batches(seed, start)
        first = list(itertools.islice(batches, 1))
        tasks = self._tasks(itertools.chain(first, batches), seed, start)
        steps = workers.run(tasks, seeds_for(seed, start.epoch, self.process_set.rank())[0])
        yield from itertools.islice(steps, 1)
        # The check comes second, so that one rank alone can look at a batch with next(iter(...)).
        settings = {
            "the data set": self.describe(),
            "the global batch size": self.batching.total(self.process_set.size()),
            "drop_last": self.batching.drop_last,
            "the number of samples done": start.samples,
        }
        if self._shuffle:
            settings |= {"the seed": seed, "the epoch": start.epoch}
        settings["the hash of the first global batch"] = fingerprint(first)
        self.require_same(gather_objects(settings, "DataLoader pass", self.process_set), _ADVICE)
        yield from steps

    def _global_batches(self, seed: int, start: Progress) -> Iterator[list[Any]]:
        order: Iterator[Any]
        if self._batch_sampler is not None:
            batches = filter(None, map(list, _drawn(self._batch_sampler, seed, start.epoch)))
            yield from itertools.islice(batches, start.batches, None)
            return
        if self._sampler is not None:
            order = itertools.islice(_drawn(self._sampler, seed, start.epoch), start.samples, None)
        elif self._shuffle:
            order = map(int, shuffled(len(self._dataset), seed, start.epoch)[start.samples :])
        else:
            order = iter(range(start.samples, len(self._dataset)))
        total = self.batching.total(self.process_set.size())
        while batch := list(itertools.islice(order, total)):
            if len(batch) == total or not self.batching.drop_last:
                yield batch

    def _tasks(self, batches: Iterable[list[Any]], seed: int, done: Progress) -> Iterator[_Task]:
        rank, size = self.process_set.rank(), self.process_set.size()
        for batch in batches:
            share = span_of(len(batch), rank, size)
            weight = len(share) * size / len(batch)
            share = share or range(1)  # A filler.
            place = done.samples + share.start
            done = dataclasses.replace(
                done, batches=done.batches + 1, samples=done.samples + len(batch)
            )
            yield _Task(batch[share.start : share.stop], seed, place, weight, done)


def _drawn(sampler: Iterable[Any], seed: int, epoch: int) -> Iterator[Any]:
    """What a user's sampler gives, with random numbers that depend on `seed` and `epoch` alone."""
    parts: list[Any] = [sampler, getattr(sampler, "sampler", None)]  # A BatchSampler holds another.
    owned = [getattr(part, "generator", None) for part in parts]
    generators = [(g, g.get_state()) for g in owned if isinstance(g, torch.Generator)]
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    items = itertools.chain.from_iterable([sampler])  # This puts off iter(sampler), which may draw.
    for number in itertools.count():
        with keeping_globals():
            seed_globals("sampler", seed, epoch, number)
            for generator, _ in generators:
                generator.manual_seed(seeds_for(generator.initial_seed(), seed, epoch, number)[0])
            drawn = list(itertools.islice(items, _DRAWN_AT_ONCE))
            for generator, state in generators:
                generator.set_state(state)
        if not drawn:
            return
        yield from drawn


def _read(dataset: Any, batching: Batching, task: _Task) -> Step:
    key = task.seed, task.progress.epoch
    if batching.batched and _reads_batches(dataset):
        seed_globals(*key, task.place)
        samples = dataset.__getitems__(task.indices)
    else:
        samples = []
        for place, index in enumerate(task.indices, task.place):
            seed_globals(*key, place)
            samples.append(dataset[index])
    return Step(batching.collate(samples), task.weight, task.progress)


def _reads_batches(dataset: Any) -> bool:
    if type(dataset) is Subset:  # It has `__getitems__` whether or not that saves anything.
        return _reads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))
