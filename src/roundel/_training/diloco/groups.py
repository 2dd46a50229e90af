"""The two process sets that DiLoCo communicates in, which are opened anew in each job.

A replica is the ranks that average their gradients in every step, and so hold the same weights.
"""

import contextlib

from roundel._collectives.process_set import ProcessSet
from roundel._engine.request import hash64
from roundel._errors import PeerLostError
from roundel._job import lifecycle
from roundel._job.job import Job

replica_set = ProcessSet([])
"""The ranks of this rank's replica."""

fragment_set = ProcessSet([])
"""All ranks, with a queue of its own, so that other collectives do not wait behind a fragment."""


def replicas(job: Job) -> list[list[int]]:
    """The ranks of each replica: those of a host, or each rank alone if there is only one host."""
    hosts = job.rank_table.hosts
    return hosts if len(hosts) > 1 else [[rank] for rank in range(job.size)]


def enter_job() -> None:
    """Open the sets in the running job, unless that has been done. Every rank must call this."""
    job = lifecycle._job
    if job is None or replicas in job.attachments:
        return
    job.attachments[replicas] = True
    own = next(ranks for ranks in replicas(job) if job.rank in ranks)
    members = {"replica": (replica_set, own), "fragments": (fragment_set, list(range(job.size)))}
    for label, (process_set, ranks) in members.items():
        process_set.ranks, process_set._engine = ranks, None
        process_set.process_set_id = hash64(f"DiLoCo {label} {ranks}".encode()) >> 12 | 1 << 52
    # An elastic job meets the loss again in its loop, which then regroups.
    with contextlib.suppress(*[PeerLostError] if job.settings.elastic else []):
        for process_set, ranks in members.values():
            process_set._engine = job.open_group(ranks, number=process_set.process_set_id)
