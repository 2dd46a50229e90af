"""Deals out what is left of an epoch among however many ranks there are now."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from roundel._job import lifecycle


class ElasticSampler(Sampler[int]):
    """Deals out the rest of an epoch among however many ranks an elastic job has now.

    Every rank makes one alike, puts it in the state, and calls `record_batch` after each step.
    Committed steps then cover each sample of an epoch once. The rest of an epoch is padded from
    its own front, so that all ranks get equally many. The sampler never communicates.

    Args:
        dataset: Anything that has a length.
        shuffle: Whether to shuffle each epoch, in an order that follows from `seed`.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._resumed = False
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch. Naming the one that has just been restored keeps its progress."""
        if not (self._resumed and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
        self._resumed = False
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one batch of `batch_size` samples on every rank as done."""
        self.processed_num += batch_size * self.num_replicas
        self._resumed = False

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._resumed = True
        if lifecycle.is_initialized():  # It is not while the job regroups, and `reset` follows.
            self.reset()

    def reset(self) -> None:
        """Deal the samples that are not yet recorded among the present ranks."""
        self.rank, self.num_replicas = lifecycle.rank(), lifecycle.size()
        self._start = self.processed_num
        self.num_samples = -(-max(len(self.dataset) - self._start, 0) // self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        padded, total = itertools.cycle(order[self._start :]), self.num_samples * self.num_replicas
        return itertools.islice(padded, self.rank, total, self.num_replicas)
