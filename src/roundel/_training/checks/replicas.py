"""Finds out whether the ranks hold the same weights and options, and names what differs.

A replica is one rank's copy of the model. A full check compares a checksum of every tensor, and
reads all the weights. A sampled check compares a few elements of each, and so can be frequent.
"""

import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._engine.request import hash64
from roundel._errors import MismatchError, by_rank
from roundel._log import log
from roundel._transport.tensor_list import as_bytes

SAMPLE_EVERY = 8
"""Steps between sampled checks. With one more for the samples to travel, that is under ten."""

# Both are primes, so that they share no period with the rows of a weight matrix.
_SAMPLES, _COLUMNS = 61, 509
_ROW_BYTES = 8 * _COLUMNS

Named = Sequence[tuple[str, Tensor]]


def check_is_due(steps_taken: int, every: int = 100) -> bool:
    """The second step is checked too: it is the first to show optimizer state that differs."""
    return every > 0 and (steps_taken == 1 or steps_taken % every == 0)


def sample_stride(elements: int) -> int:
    """A sample of a flattened tensor is every so many of its elements. The number is odd."""
    return max((elements // _SAMPLES - 1) | 1, 1)


def _condensed(tensor: Tensor) -> Tensor:
    """At most two rows of bytes that depend on every bit, made at the speed of memory."""
    if tensor.is_sparse:  # As a dense one it might be a whole table of embeddings.
        tensor = tensor.detach().coalesce()
        return torch.cat([_condensed(tensor.indices()), _condensed(tensor.values())])
    data = as_bytes(tensor.detach().to_dense().resolve_conj().contiguous())
    rows = len(data) // _ROW_BYTES
    if rows < 2:
        return data
    if data.storage_offset() % 8:
        data = data.clone()
    sums = data[: rows * _ROW_BYTES].view(torch.int64).view(rows, _COLUMNS).sum(0)
    return torch.cat([sums.view(torch.uint8), data[rows * _ROW_BYTES :]])


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """One for each tensor, whatever its memory format. It waits for the GPU."""
    rows = list(map(_condensed, tensors))
    if len({row.device for row in rows}) == 1 and rows[0].is_cuda:  # One wait, not one for each.
        rows = list(torch.cat(rows).cpu().split(list(map(len, rows))))
    return [zlib.crc32(row.cpu().numpy().data) for row in rows]


def checksums_by_name(tensors: Named) -> dict[str, int]:
    return dict(zip((n for n, _ in tensors), checksums(t for _, t in tensors), strict=True))


def _norm(tensor: Tensor) -> float:
    values = tensor.detach().to_dense()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return float(torch.linalg.vector_norm(values))


def spell_option(value: Any) -> str:
    """The same text for equal options, in any process."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool | str | torch.dtype | None):
        return repr(value)
    if isinstance(value, numbers.Real):
        return repr(value).removesuffix(".0")
    if isinstance(value, list | tuple):
        return f"({', '.join(map(spell_option, value))})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{k}: {spell_option(v)}' for k, v in value.items()))}}}"
    return f"a {type(value).__name__}"  # Its repr may hold an address.


def fingerprint(tensors: Named, options: Mapping[str, Any]) -> int:
    """64 bits that are equal on ranks whose tensors and options are."""
    return hash64(spell_option([options, checksums_by_name(tensors)]).encode())


def differing(tables: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all the ranks' tables."""
    tables = list(tables)
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({table.get(key) for table in tables}) > 1]


def and_more(names: Sequence[str]) -> str:
    return f'"{names[0]}"' + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def find_difference(
    tensors: Named,
    options: Mapping[str, Any],
    *,
    name: str,
    process_set: ProcessSet = global_process_set,
    broadcasts: str = "broadcast_parameters() and broadcast_optimizer_state()",
) -> str | None:
    """A message about what differs, the same on every rank, or None. Joined ranks are skipped.

    The keys of `options` are phrases, as in 'the option "lr" of parameter group 0'.
    """
    spelled = {key: spell_option(value) for key, value in options.items()}
    sums = checksums_by_name(tensors)
    everyone = gather_objects((spelled, sums), name, process_set, skip_joined=True)
    if keys := differing(pair[0] for pair in everyone.values()):
        values = {rank: pair[0].get(keys[0], "not set") for rank, pair in everyone.items()}
        return (
            f"Replicas differ in {keys[0]}.\n{by_rank(values)}\n"
            "Set it alike on every rank: give schedulers a metric that is averaged over the "
            "ranks, and call broadcast_optimizer_state() after loading a checkpoint on one. If "
            "ranks run out of data at different times, call roundel.join(state=[scheduler])."
        )
    if keys := differing(pair[1] for pair in everyone.values()):
        own = next((t.detach().to_dense() for n, t in tensors if n == keys[0]), None)
        summary = "absent"
        if own is not None:
            summary = (
                f"shape {tuple(own.shape)}, norm {_norm(own):.7g}, checksum {sums[keys[0]]:08x}"
            )
        return (
            f"Replicas differ in the parameter {and_more(keys)}.\n"
            f"{by_rank(gather_objects(summary, name, process_set, skip_joined=True))}\n"
            f"Call {broadcasts} after building or loading the model, and make every change to "
            "the weights on all ranks."
        )
    return None


class ReplicaCheck:
    """Checks the replicas of one model. A difference is raised if `strict`, or else logged once.

    `every` is the number of steps between full checks, or 0 for no checks of either kind.
    """

    def __init__(self, every: int, strict: bool) -> None:
        self.every = every
        self.strict = strict

    def report(self, difference: str) -> None:
        """Every rank must call this, since one that only logs stops checking."""
        if self.strict:
            raise MismatchError(difference)
        if self.every:
            self.every = 0
            log.warning("%s", difference)

    def is_due(self, steps_taken: int) -> bool:
        """Whether `check` has anything to do before this step."""
        sampled = self.every > 0 and steps_taken % SAMPLE_EVERY == 0
        return sampled or check_is_due(steps_taken, self.every)

    def check(
        self, steps_taken: int, tensors: Named, name: str, process_set: ProcessSet, **more: str
    ) -> None:
        """Run the check that is due, and wait for it. `more` goes to `find_difference`."""
        if not self.is_due(steps_taken):
            return
        if not check_is_due(steps_taken, self.every):
            samples = [(n, t.reshape(-1)[:: sample_stride(t.numel())]) for n, t in tensors]
            everyone = gather_objects(fingerprint(samples, {}), name, process_set, skip_joined=True)
            if len(set(everyone.values())) == 1:
                return
        if found := find_difference(tensors, {}, name=name, process_set=process_set, **more):
            self.report(found)
