"""An allreduce that recurs at every step, and so is checked and described only once."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from roundel._collectives.handle import Handle
from roundel._collectives.ops import Op
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.start import Context, reduction_spec
from roundel._engine.request import Request
from roundel._kernels.flags import Flags
from roundel._kernels.packing import PaddedList

_DTYPE = attrgetter("dtype")


def _looks(tensors: Sequence[Tensor]) -> list[object]:
    return [*map(Tensor.numel, tensors), *map(_DTYPE, tensors), *map(Tensor.get_device, tensors)]


def plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the memory of each of these strided tensors holds its values as they are."""
    ordinary = set(map(type, tensors)) == {Tensor} and not any(map(Tensor.is_neg, tensors))
    return ordinary and all(map(Tensor.data_ptr, tensors))


class Routine:
    """Reduces in place, each time, tensors of the lengths, dtypes and devices of the first ones.

    The caller promises `plain` CPU or CUDA tensors of real numbers, which share no memory and which
    nobody will touch meanwhile. The first ones are contiguous. So are later ones, except that
    `on_one_gpu` their axes may be stored in any order. `fields` are those of `Spec`.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        name: str,
        process_set: ProcessSet,
        op: Op,
        prescale: float = 1.0,
        postscale: float = 1.0,
        **fields: Any,
    ) -> None:
        self.name = name
        self._process_set = process_set
        self._looks = _looks(tensors)
        spec = reduction_spec("allreduce", tensors, op, prescale, postscale, **fields)
        self._pattern = Request(spec, name)
        kinds: set[tuple[torch.dtype, torch.device]] = {(t.dtype, t.device) for t in tensors}
        self.on_one_gpu = len(kinds) == 1 and tensors[0].is_cuda
        self._layout = PaddedList(tensors).layout if self.on_one_gpu else None

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        return _looks(tensors) == self._looks

    def start(
        self, tensors: Sequence[Tensor], context: Context, blocking: bool, watched: bool = False
    ) -> tuple[Handle[None], Flags | None]:
        """If tensors `on_one_gpu` are `watched`, the flags tell which were not finite."""
        engine = self._process_set._require("allreduce")
        request = self._pattern.again(tensors, context)
        if self._layout:
            request.bundle = PaddedList(tensors, layout=self._layout)
        engine.executor.comm_stream.admit(request)
        if watched:
            request.flags = Flags(len(tensors))
        engine.submit(request, background=not blocking)
        return Handle(engine, request, type(None), blocking), request.flags
