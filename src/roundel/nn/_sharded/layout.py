"""Which ranks hold the parts of a layer, and which hold copies of each part."""

import uuid
from dataclasses import dataclass
from typing import Literal

from roundel._collectives.objects import allgather_object
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._errors import RoundelError, by_rank
from roundel._job.job import Job
from roundel._job.lifecycle import current_job, process_set_of
from roundel._transport.tensor_list import span_of

Spread = ProcessSet | Literal["host"]  # The ranks that a layer is spread over, as users name them.


def _token(job: Job) -> str:
    """Identifies one rank of one job, in a pickle too. All jobs of one rank have one layout."""
    if Layout not in job.attachments:
        job.attachments[Layout] = "" if job.size == 1 else uuid.uuid4().hex
    return job.attachments[Layout]


@dataclass(frozen=True)
class Layout:
    """The ranks in `shards` hold one copy of a layer between them, and this rank holds the part
    at `position` of `size`. The ranks in `replicas`, if there are any, hold that same part.
    """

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
        """Every rank must call this. The sets that they name must divide the job equally."""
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

    def require_current(self, what: str) -> None:
        if self.token != _token(job := current_job(what)):
            raise RoundelError(
                f"{what} was sharded for another job or rank: for rank {self.rank} of "
                f"{self.job_size}, and this is rank {job.rank} of {job.size}. Load its last "
                "checkpoint with roundel.checkpoint.load(), which shards it again."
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
