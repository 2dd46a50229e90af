"""The holders of an optimizer's state: the ranks among which one copy of it is divided."""

from roundel._collectives.process_set import ProcessSet
from roundel._engine.request import hash64
from roundel._errors import name_ranks
from roundel._job import lifecycle
from roundel._training.options import Options


def holder_ranks(options: Options) -> list[int] | None:
    """Those that this rank is one of, or None while there is no job."""
    if not (job := lifecycle._job):
        return None
    if not (engine := options.process_set._engine):
        return [job.rank]
    within = options.shard_within
    if not isinstance(within, ProcessSet):
        near = set(job.rank_table.neighbours(job.rank))
        return [rank for rank in engine.ranks if not within or rank in near]
    if not within.included() or not set(within.ranks or ()) <= set(engine.ranks):
        raise ValueError(
            f"shard_within has {name_ranks(within.ranks or ())}, and rank {job.rank} trains with "
            f"{name_ranks(engine.ranks)}. Divide those into process sets, and pass on each rank "
            "the set that includes it."
        )
    return within.ranks


def holders_of(options: Options) -> ProcessSet:
    """The same ranks as a process set. The first call for a host waits for the others there."""
    if isinstance(options.shard_within, ProcessSet):
        return options.shard_within
    job, ranks = lifecycle.current_job("A sharded optimizer"), holder_ranks(options) or []
    if ranks == options.process_set.ranks:
        return options.process_set
    if (key := f"holders {ranks}") not in job.attachments:
        # The members open it on their own, since no call of the optimizer involves the whole job.
        holders = ProcessSet(ranks)
        holders.process_set_id = hash64(key.encode()) >> 12 | 1 << 52
        holders._engine = job.open_group(ranks, number=holders.process_set_id)
        job.attachments[key] = holders
    opened: ProcessSet = job.attachments[key]
    return opened
