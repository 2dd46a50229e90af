"""Which ranks hold the parts of a layer, and which hold copies of each part."""

import uuid
import weakref
from dataclasses import dataclass
from typing import Literal

from roundel._collectives.objects import allgather_object
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._errors import RoundelError, by_rank
from roundel._job.job import Job
from roundel._job.lifecycle import current_job, process_set_of
from roundel._transport.tensor_list import span_of

Spread = ProcessSet | Literal["host"]

_tokens: "weakref.WeakKeyDictionary[Job, str]" = weakref.WeakKeyDictionary()


def _token(job: Job) -> str:
    """Stands for one rank of one job, in a pickle too. All jobs of one rank cut alike."""
    if job not in _tokens:
        _tokens[job] = "" if job.size == 1 else uuid.uuid4().hex
    return _tokens[job]


@dataclass(frozen=True)
class Layout:
    """This rank holds the part at `position` among `shards`, and so do its `replicas`."""

    spread: Spread
    shards: ProcessSet
    replicas: ProcessSet | None
    position: int
    size: int
    rank: int
    job_size: int
    token: str

    @classmethod
    def of(cls, spread: Spread, what: str) -> "Layout":
        """Every rank must call this. The sets that they name must tile the job in equal sizes."""
        job = current_job(what)
        shards, replicas = global_process_set, None
        if spread is not global_process_set:
            groups = _groups(job, spread, what)
            shards = _own(job, groups)
            if len(groups) > 1:
                replicas = _own(job, list(zip(*groups, strict=True)))
        place = shards.rank(), shards.size(), job.rank, job.size
        return cls(spread, shards, replicas, *place, _token(job))

    def span(self, length: int) -> range:
        return span_of(length, self.position, self.size)

    def is_current(self, what: str) -> bool:
        return self.token == _token(current_job(what))

    def require_current(self, what: str) -> None:
        if not self.is_current(what):
            job = current_job(what)
            raise RoundelError(
                f"{what} was cut for another job or rank: for rank {self.rank} of {self.job_size}, "
                f"and this is rank {job.rank} of {job.size}. Load its last checkpoint with "
                "roundel.checkpoint.load(), which cuts it again."
            )


def _own(job: Job, groups: list[tuple[int, ...]]) -> ProcessSet:
    sets = [process_set_of(group) for group in groups]
    return next(s for s, group in zip(sets, groups, strict=True) if job.rank in group)


def _groups(job: Job, spread: Spread, what: str) -> list[tuple[int, ...]]:
    if isinstance(spread, ProcessSet):
        named = allgather_object(tuple(spread.ranks or ()), name="roundel.nn process sets")
    elif spread == "host":
        named = [tuple(job.rank_table.neighbours(rank)) for rank in range(job.size)]
    else:
        raise TypeError(f'{what}: process_set must be a ProcessSet or "host", not {spread!r:.80}.')
    groups = sorted(set(named))
    if (
        sorted(rank for group in groups for rank in group) != list(range(job.size))
        or any(rank not in group for rank, group in enumerate(named))
        or len(set(map(len, groups))) > 1
    ):
        raise ValueError(
            f"{what} cannot be sharded over these sets of ranks.\n"
            f"{by_rank(dict(enumerate(map(list, named))))}\n"
            "Every rank must name a set that it is in, and the sets must divide the job into "
            "equal parts. Without process_set, the layer is sharded over all ranks."
        )
    return groups
