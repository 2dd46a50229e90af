"""Copies in host memory, which a background save writes out while training goes on.

CPU tensors are copied at once. GPU tensors are copied on a side stream, into pinned memory. The
*stable* ones, which normally only an optimizer's step changes, are copied last, and only the next
step waits for them. The caller's stream waits at once for the rest, such as buffers.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from roundel._training import snapshots
from roundel.checkpoint._container import CheckpointError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The last snapshot's memory, by shape, dtype and pinning. Fresh memory is far slower to fill.
_buffers: dict[tuple[torch.Size, torch.dtype, bool], list[Tensor]] = {}


def free_buffers() -> None:
    _buffers.clear()


def _buffers_for(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Host memory for each of `tensors`. It is the last snapshot's, where that fits."""
    keys = defaultdict(list)
    for key, tensor in tensors.items():
        keys[tensor.shape, tensor.dtype, tensor.is_cuda].append(key)
    for kind in _buffers.keys() - keys.keys():
        del _buffers[kind]
    for kind, alike in keys.items():
        (shape, dtype, pinned), kept = kind, _buffers.get(kind, [])[: len(alike)]
        _buffers[kind] = kept + [
            torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
            for _ in alike[len(kept) :]
        ]
    return {key: x for kind in keys for key, x in zip(keys[kind], _buffers[kind], strict=True)}


def bit_sum(tensor: Tensor) -> Tensor:
    """The wrapping sum of the elements' bits, which is the same on any device."""
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    register_optimizer_step_pre_hook(snapshots.before_writing_weights)
    return torch.cuda.Stream(device)


def _has_graphs() -> bool:
    """Whether a CUDA graph may exist. If it holds an optimizer's step, its replay runs no hook."""
    return any(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())


class Snapshot:
    """The values that dense, real `tensors` have now. Only one snapshot is in use at a time."""

    def __init__(self, tensors: Mapping[str, Tensor], stable: Collection[str]) -> None:
        self._sources = dict(tensors)
        self._copies = _buffers_for(self._sources)
        self._copied: list[torch.cuda.Event] = []
        self._sums: list[tuple[list[str], Tensor]] = []
        on_gpus = defaultdict(list)
        for key, source in self._sources.items():
            if source.is_cuda:
                on_gpus[source.device].append(key)
            else:
                self._copies[key].copy_(source)
        stable = () if on_gpus and _has_graphs() else stable
        for device, keys in on_gpus.items():
            self._start_copies(
                device, [k for k in keys if k not in stable], [k for k in keys if k in stable]
            )

    def _start_copies(self, device: torch.device, first: list[str], stable: list[str]) -> None:
        current, side = torch.cuda.current_stream(device), _side_stream(device)
        if stable:  # A script may yet change one, say to evaluate averaged weights. This shows it.
            sums = torch.stack([bit_sum(self._sources[key]) for key in stable])
            self._sums.append((stable, sums.to("cpu", non_blocking=True)))
        side.wait_stream(current)
        with torch.cuda.stream(side):
            for key in first:
                self._copies[key].copy_(self._sources[key], non_blocking=True)
            current.wait_stream(side)
            for key in stable:
                self._copies[key].copy_(self._sources[key], non_blocking=True)
        self._copied.append(copied := side.record_event(torch.cuda.Event(blocking=True)))
        snapshots.unawaited.append((device, copied))

    def result(self) -> dict[str, Tensor]:
        """Wait for the copies. Any thread may call this."""
        for copied in self._copied:
            copied.synchronize()
        self._sources.clear()  # Until now their memory must not be given to another tensor.
        for keys, sums in self._sums:
            for key, expected in zip(keys, sums.tolist(), strict=True):
                if bit_sum(self._copies[key]).item() != expected:
                    raise CheckpointError(
                        f'"{key}" was changed outside an optimizer\'s step(), while it was being '
                        "copied from the GPU. Call wait() before such a change."
                    )
        return self._copies
