"""The public loader: its options, its epochs and its saved state."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._data.loading.indexed import IndexedSource
from roundel._data.loading.source import Batching, Progress, Source
from roundel._data.loading.stream_reader import StreamReader, has_exact_state
from roundel._data.loading.streams import Places, StreamSource
from roundel._data.loading.workers import Workers
from roundel._data.sampler import ShardSampler, at_least
from roundel._log import log
from roundel.nn._nested import parts, rebuild

T = TypeVar("T")

_VERSION = 1


class DataLoader(data.DataLoader[T]):
    """A PyTorch `DataLoader` that divides each batch among the ranks, and can resume anywhere.

    A *global batch* is what all ranks together train on in one step. Every rank must make the
    loader with the same options, and make the same passes over it. All take the same number of
    steps: a rank with no sample left gets a *filler*, which is a batch whose `weight` is 0.

    Args:
        dataset: The whole of a map-style data set, or a stream (an `IterableDataset`).
        batch_size: The samples for each rank. None means that each sample is a whole batch.
        shuffle: Whether each epoch has a new order, which follows from `seed` and the epoch.
        sampler: The order of the samples, for all ranks together.
        batch_sampler: The global batches, as lists of indices.
        num_workers: The processes that read for this rank. They ignore SIGTERM, SIGUSR1 and
            Ctrl-C, and end with the rank.
        collate_fn: Makes this rank's batch from its samples.
        global_batch_size: The samples for all ranks together. Give this or `batch_size`.
        seed: Decides the order, and the random numbers that the data set draws. The default is
            the initial seed of `generator`, or else 0.
        device: Where to move each batch, such as `roundel.device()`.
        stop: Whether an epoch ends when the "last" rank's stream has run dry, or the "first".
        split_stream: True if all ranks have the same stream, of which each should keep its part.
            Otherwise each rank's stream is its own.
        replay: Whether a stream resumes by reading the epoch's samples again, and not through
            its `state_dict`. By default it does if it has none, or has Hugging Face's shuffle
            buffer, which that leaves out.
        process_set: The ranks that share the data.
        **options: PyTorch's other options. `drop_last` drops an incomplete global batch.

    Raises:
        ValueError: If the options contradict each other.
        MismatchError: On every rank during a pass, if their data sets or options differ.

    Example:
        >>> loader = roundel.DataLoader(dataset, global_batch_size=256, shuffle=True)
        >>> for epoch in loader.epochs(10):
        ...     for x, y in loader:
        ...         optimizer.zero_grad()
        ...         (cross_entropy(model(x), y) * loader.weight).backward()
        ...         optimizer.step()
    """

    def __init__(
        self,
        dataset: data.Dataset[T],
        batch_size: int | EllipsisType | None = ...,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        global_batch_size: int | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        stop: Literal["last", "first"] = "last",
        split_stream: bool = False,
        replay: bool | None = None,
        process_set: ProcessSet = global_process_set,
        **options: Any,
    ) -> None:
        batched = (
            batch_size is not None or global_batch_size is not None or batch_sampler is not None
        )
        each, total = _sizes(batch_size, global_batch_size, batch_sampler)
        _refuse_divided(sampler, batch_sampler, getattr(batch_sampler, "sampler", None))
        if stop not in ("last", "first"):
            raise ValueError(f'DataLoader: stop must be "last" or "first", not {stop!r:.80}.')
        # PyTorch checks its own options, and chooses the default `collate_fn`.
        size = (each or 1) if batched else None
        super().__init__(
            dataset, size, shuffle, sampler, batch_sampler, num_workers, collate_fn, **options
        )
        vars(self)["batch_size"] = each  # PyTorch forbids an assignment.
        self.global_batch_size = total
        if seed is None:
            seed = self.generator.initial_seed() if self.generator else 0
        self.seed = at_least(0, seed, "DataLoader: seed")
        self.device = None if device is None else torch.device(device)
        self._weight = 1.0
        self._heeds_weight = False  # Whether the script has read it, or has been told to.

        batching = Batching(batched, each, total, self.drop_last, self.collate_fn)
        self._source: Source
        if isinstance(dataset, data.IterableDataset):
            reader = StreamReader(
                dataset,
                batching,
                stateful=_resumes_by_state(dataset, replay),
                lasting=self.persistent_workers or not num_workers,
            )
            self._source = StreamSource(
                reader,
                batching,
                process_set,
                num_workers=num_workers,
                stop=stop,
                split=split_stream,
            )
        else:
            self._source = IndexedSource(
                dataset,
                batching,
                process_set,
                shuffle=bool(shuffle),
                sampler=sampler,
                batch_sampler=batch_sampler,
            )
        self._workers: tuple[object, Workers] | None = None
        self._epochs_loop: object = None  # Stands for the running call of `epochs`.
        self._go_to(Progress())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("collate_fn", "num_workers", "global_batch_size") and "_source" in vars(self):
            raise ValueError(f"DataLoader: {name} cannot be changed. Make a new loader.")
        super().__setattr__(name, value)

    @property
    def weight(self) -> float:
        """The factor for the current batch's mean loss that makes every sample count alike.

        It is 1 when all ranks have equally many samples, and 0 for a filler.
        """
        self._heeds_weight = True
        return self._weight

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0."""
        return self._now.epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch have been handed out, those before a resume included."""
        return self._now.batches

    def epochs(self, count: int) -> Iterator[int]:
        """Count from the current epoch to `count - 1`. Make one pass over the loader in each.

        After `load_state_dict` it begins with the saved epoch, of which that pass gives the rest.
        Passes outside such a loop do not count.
        """
        count = at_least(0, count, "DataLoader: the number of epochs")
        self._epochs_loop = this_loop = object()
        try:
            self._go_to(self._bookmark.resumable())
            while self.epoch < count:
                start = self._start
                yield self.epoch
                if self._begun or self._start is start:  # Or else the loop has loaded a state.
                    self._go_to(self._now.next_epoch())
        finally:
            if self._epochs_loop is this_loop:
                self._epochs_loop = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the one that was just loaded keeps its position."""
        epoch = at_least(0, epoch, "DataLoader: epoch")
        same = epoch == self._start.epoch
        self._go_to(self._start if same else Progress(epoch, streams=self._now.streams))

    def _go_to(self, progress: Progress) -> None:
        self._now = progress
        self._start = progress  # Where the next pass begins, unless it begins a new epoch.
        self._bookmark = progress  # Where the next call of `epochs` begins.
        self._begun = False

    def __len__(self) -> int:
        """The steps of a whole epoch. A loader over a stream has no length."""
        return self._source.length()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """A pass. Outside `epochs`, each pass after the first is a new epoch."""
        engine = self._source.process_set._require("DataLoader")
        # A worker knows the rank and size that the job had when it started.
        if self._workers is None or self._workers[0] is not engine:
            self._workers = engine, Workers(self._source.reader(), self)
        return self._pass(self._workers[1])

    def _pass(self, workers: Workers) -> Iterator[Any]:
        if self._begun and not self._epochs_loop:
            self._start = self._now.next_epoch()
        self._begun = True
        done = start = self._start
        self._note(done)
        for step in self._source.steps(workers, self.seed, start):
            if (done := step.progress).finished:
                break
            self._weight = step.weight
            self._note(done)
            yield step.batch if self.device is None else _moved(step.batch, self.device)
        self._note(dataclasses.replace(done, finished=True))
        self._start = Progress(start.epoch)
        if not (self._weight or self._heeds_weight):
            self._heeds_weight = True
            log.warning(
                "DataLoader: this rank ran out of samples and got a filler batch, but the script "
                "has not read loader.weight, so the filler counts like real data. Multiply the "
                "loss by loader.weight, or leave out the results of a batch for which it is 0."
            )

    def _note(self, progress: Progress) -> None:
        self._now = progress
        if self._epochs_loop:
            self._bookmark = progress

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. It does not communicate.

        It is the same on all ranks, unless each has a stream of its own.
        """
        now = self._now.resumable()
        return {
            "version": _VERSION,
            "data": self._source.describe(),
            "seed": self.seed,
            "epoch": now.epoch,
            "batches": now.batches,
            "samples": now.samples,
            "streams": now.streams and now.streams.to_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. Every rank must call this.

        The number of ranks and the batch size may have changed. Skipped samples of a map-style
        data set are not read.

        Raises:
            ValueError: If `state` is from the middle of an epoch that this loader cannot finish,
                because it has other data, or its streams are divided in another way.
        """
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise ValueError(
                f"DataLoader: {state!r:.80} is not the state of a roundel.DataLoader in version "
                f"{_VERSION}. If a newer Roundel saved it, upgrade."
            )
        streams = state["streams"] and Places.from_dict(state["streams"])
        if state["batches"]:
            self._source.check_can_go_on(state["data"], streams)
        self.seed = state["seed"]
        self._go_to(Progress(state["epoch"], state["batches"], state["samples"], streams=streams))


def _sizes(batch_size: Any, total: Any, batch_sampler: Any) -> tuple[int | None, int | None]:
    """The checked sizes of a rank's batch and of the global batch."""
    each = None if batch_size is ... else batch_size
    given = sum(option is not None for option in (each, total, batch_sampler))
    if given > 1 or (given == 0 and batch_size is ...):
        raise ValueError(
            "DataLoader: give exactly one of global_batch_size (for all ranks together), "
            "batch_size (for each rank) and batch_sampler."
        )
    return (
        None if each is None else at_least(1, each, "DataLoader: batch_size"),
        None if total is None else at_least(1, total, "DataLoader: global_batch_size"),
    )


def _refuse_divided(*samplers: Any) -> None:
    for sampler in samplers:
        if isinstance(sampler, ShardSampler) or hasattr(sampler, "num_replicas"):
            raise ValueError(
                f"DataLoader divides the samples among the ranks, and {type(sampler).__name__} "
                "would do so a second time. Leave it out, and pass shuffle=True if it shuffled."
            )


def _resumes_by_state(stream: Any, replay: bool | None) -> bool:
    if replay is False and not hasattr(stream, "state_dict"):
        raise ValueError(
            f"DataLoader: replay=False needs a stream with a state_dict(), and "
            f"{type(stream).__name__} has none."
        )
    return has_exact_state(stream) if replay is None else not replay


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if inside := parts(batch):
        return rebuild(batch, {key: _moved(part, device) for key, part in inside.items()})
    return batch.to(device) if hasattr(batch, "to") else batch
