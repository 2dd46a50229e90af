"""Finds out whether the ranks hold the same weights and options, and names what differs."""

import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._engine.request import hash64
from roundel._errors import by_rank
from roundel._transport.tensor_list import as_bytes

_COLUMNS = 509  # A prime, so that exchanging two rows of a weight matrix changes the sums.
_ROW_BYTES = 8 * _COLUMNS

Named = Sequence[tuple[str, Tensor]]


def check_is_due(steps_taken: int, every: int = 100) -> bool:
    """The second step is checked too: it is the first to show optimizer state that differs."""
    return every > 0 and (steps_taken == 1 or steps_taken % every == 0)


def _condensed(tensor: Tensor) -> Tensor:
    """At most two rows of bytes that depend on every bit, made at the speed of memory."""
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
    return [zlib.crc32(_condensed(tensor).cpu().numpy().data) for tensor in tensors]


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
    """64 bits that are equal on ranks between which `find_difference` finds none."""
    return hash64(repr((spell_option(options), checksums(t for _, t in tensors))).encode())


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
    sums = dict(zip((n for n, _ in tensors), checksums(t for _, t in tensors), strict=True))
    everyone = gather_objects((spelled, sums), name, process_set, skip_joined=True)

    def differing(part: int) -> list[str]:
        tables = [pair[part] for pair in everyone.values()]
        keys = dict.fromkeys(key for table in tables for key in table)
        return [key for key in keys if len({table.get(key) for table in tables}) > 1]

    if keys := differing(0):
        values = {rank: pair[0].get(keys[0], "not set") for rank, pair in everyone.items()}
        return (
            f"Replicas differ in {keys[0]}.\n{by_rank(values)}\n"
            "Set it alike on every rank: give schedulers a metric that is averaged over the "
            "ranks, and call broadcast_optimizer_state() after loading a checkpoint on one."
        )
    if keys := differing(1):
        own = next((t.detach().to_dense() for n, t in tensors if n == keys[0]), None)
        summary = "absent"
        if own is not None:
            norm = torch.linalg.vector_norm(own if own.is_complex() else own.float()).item()
            summary = f"shape {tuple(own.shape)}, norm {norm:.7g}, checksum {sums[keys[0]]:08x}"
        others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        return (
            f'Replicas differ in the parameter "{keys[0]}"{others}.\n'
            f"{by_rank(gather_objects(summary, name, process_set, skip_joined=True))}\n"
            f"Call {broadcasts} after building or loading the model, and make every change to "
            "the weights on all ranks."
        )
    return None
