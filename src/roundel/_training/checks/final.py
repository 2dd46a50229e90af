"""The last replica check, when the job ends.

It is no collective, since one rank may go on for hours after the others have left. The first rank
of a process set and each other rank leave their checksums for each other, and whoever is still
there compares them. Weights that the script has changed since the last step, say to export them,
are left out.
"""

import collections
from typing import Any

import torch

from roundel._errors import MismatchError, by_rank, name_ranks
from roundel._job import lifecycle
from roundel._job.job import Job
from roundel._log import log
from roundel._training import registry
from roundel._training.checks import replicas
from roundel._training.checks.drift import DriftCheck, rounding_error

_TOPIC = "last replica check"
_PATIENCE = 1.0  # Seconds, so that ranks which leave together all learn the result.
_MOST_RECORDS = 256  # Of optimizers that have been discarded; the latest are kept.


def record(check: DriftCheck, steps: int) -> None:
    """Keep what the last check needs, since an optimizer is often gone before the job ends."""
    job, engine = lifecycle._job, check.process_set._engine
    if not (job and engine and check.every and check.unverified) or engine.fault:
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    weights, sure = check.untouched()
    sums = replicas.checksums_by_name(weights)
    summaries = {
        name: [sums[name], replicas.norm(w), rounding_error(w) * w.numel() ** 0.5 * check.nudged]
        for name, w in weights
    }
    entry = {"steps": steps, "raises": check.strict and sure, "weights": summaries}
    job.attachments[_TOPIC].append((check.name, list(engine.ranks), entry))


def arrange(job: Job) -> None:
    if _TOPIC not in job.attachments:
        job.attachments[_TOPIC] = collections.deque(maxlen=_MOST_RECORDS)
        job.before_shutdown.append(_compare)


def _compare() -> None:
    job = lifecycle.current_job("shutdown()")
    for tracker in registry.current().members():
        for check in tracker.checks.values():
            record(check, tracker.steps)
    own, peers = {}, set()
    for name, ranks, entry in job.attachments[_TOPIC]:
        own[f"{name} of {name_ranks(ranks)}"] = entry | {"name": name}
        peers.update(ranks[1:] if job.rank == ranks[0] else ranks[:1])
    job.watchdog.mailbox.post(_TOPIC, own, peers)
    everyone = job.watchdog.mailbox.collect(_TOPIC, peers, _PATIENCE) | {job.rank: own}
    for key, entry in own.items():
        entries = {rank: theirs[key] for rank, theirs in everyone.items() if key in theirs}
        if message := _difference(entry, entries):
            if all(other["raises"] for other in entries.values()):
                raise MismatchError(message)
            log.warning("%s", message)


def _difference(own: dict[str, Any], entries: dict[int, dict[str, Any]]) -> str | None:
    for name, (checksum, norm, _) in own["weights"].items():
        found = {rank: e["weights"][name] for rank, e in entries.items() if name in e["weights"]}
        slack = max(summary[2] for summary in found.values())  # For the traces of nudges.
        if any(c != checksum and not abs(n - norm) < slack for c, n, _ in found.values()):
            values = {
                rank: f"{entries[rank]['steps']} steps, norm {n:.7g}, checksum {c:08x}"
                for rank, (c, n, _) in found.items()
            }
            return (
                f'{own["name"]}, at the end: Replicas differ in the parameter "{name}".\n'
                f"{by_rank(values)}\nThey drifted apart in the last steps. Call step() on every "
                "rank, and make every change to the weights or their gradients on all ranks."
            )
    return None
