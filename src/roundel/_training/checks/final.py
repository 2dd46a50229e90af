"""The last replica check, when the job ends.

It is no collective, since one rank may go on for hours after the others have left. The first rank
of a process set and each other rank leave their checksums for each other, and whoever is still
there compares them. Weights that the script has changed since the last step, say to export them,
are left out.
"""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._errors import MismatchError, by_rank, name_ranks
from roundel._job import lifecycle
from roundel._job.job import Job
from roundel._log import log
from roundel._training import registry
from roundel._training.checks import replicas
from roundel._training.checks.drift import DriftCheck, is_rounding, rounding_error

_TOPIC = "last replica check"
_COLUMNS = 7
_PATIENCE = 1.0  # Seconds, so that ranks which leave together all learn the result.
_MOST_RECORDS = 256  # Of optimizers that have been discarded; the latest are kept.


class _Summary(NamedTuple):
    checksum: int
    sums: list[float]  # Of every seventh element, scaled so that rounding errors stay as large.
    rounding: float
    half: bool
    sure: bool  # Whether the weight is known to be as the last step left it.


def _column_sums(weight: Tensor) -> list[float]:
    flat = weight.detach().to_dense().reshape(-1).real
    sums = torch.stack(
        [flat[column::_COLUMNS].sum(dtype=torch.float64) for column in range(_COLUMNS)]
    )
    return (sums / max(len(flat) / _COLUMNS, 1) ** 0.5).tolist()


def record(check: DriftCheck, steps: int) -> None:
    """Keep what the last check needs, since an optimizer is often gone before the job ends."""
    job, engine = lifecycle._job, check.process_set._engine
    if not (job and engine and check.every and check.unverified) or engine.fault:
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    weights = check.untouched()
    sums = replicas.checksums(weight for _, weight, _ in weights)
    summaries = {
        name: _Summary(checksum, _column_sums(w), rounding_error(w), w.element_size() <= 2, sure)
        for (name, w, sure), checksum in zip(weights, sums, strict=True)
    }
    entry = {"steps": steps, "strict": check.strict, "nudged": check.nudged, "weights": summaries}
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
        _report(entry, entries)


def _report(own: dict[str, Any], entries: dict[int, dict[str, Any]]) -> None:
    """Raise for drift that is sure, and warn of a difference that the script may have made."""
    nudged, differing = any(entry["nudged"] for entry in entries.values()), {}
    for name in own["weights"]:
        found = {
            r: _Summary(*e["weights"][name]) for r, e in entries.items() if name in e["weights"]
        }
        if len({summary.checksum for summary in found.values()}) > 1:
            differing[name] = found
    count = len(differing)
    for name, found in list(differing.items()):
        sums = torch.tensor([s.sums for s in found.values()], dtype=torch.float64, device="cpu")
        first = next(iter(found.values()))
        if is_rounding(sums.amax(0) - sums.amin(0), first.rounding, first.half, nudged, count):
            del differing[name]
    if not differing:
        return
    sure = [name for name, found in differing.items() if all(s.sure for s in found.values())]
    name = (sure or list(differing))[0]
    values = {
        rank: f"{entries[rank]['steps']} steps, checksum {summary.checksum:08x}"
        for rank, summary in differing[name].items()
    }
    message = (
        f'{own["name"]}, at the end: Replicas differ in the parameter "{name}".\n'
        f"{by_rank(values)}\n"
        f"{'They' if sure else 'Unless the script has changed it since the last step, they'} "
        "drifted apart in the last steps. Call step() on every rank, and make every change to the "
        "weights or their gradients on all ranks."
    )
    if sure and own["strict"]:
        raise MismatchError(message)
    log.warning("%s", message)
