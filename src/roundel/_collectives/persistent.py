"""Persistent operations: checked and described once, and then started many times.

The optimizer makes one for each bucket. A plain call that is repeated gets one from a cache. Ranks
still compare digests at every start, so one rank's persistent operation may pair with another's
ordinary call.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from roundel._collectives.compression import Cast
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Op
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.staging import bump_versions, lasting
from roundel._collectives.start import reduction_spec
from roundel._engine.direct import direct_call
from roundel._engine.request import Context, Request, Spec
from roundel._kernels import native
from roundel._kernels.flags import Flags
from roundel._kernels.native import form_of, layouts_of
from roundel._kernels.packing import PaddedList
from roundel._kernels.residual import Residual

_DTYPE = attrgetter("dtype")
_MOST_CACHED = 1024
_MOST_GUESSED_BYTES = 2**20  # Of an allgather's output, allocated before its size is known.
_CONSTANTS = (int, float, str, Cast)  # A tensor or a user's compressor may change.


def plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the memory of each of these strided tensors holds its values as they are."""
    ordinary = set(map(type, tensors)) == {Tensor} and not any(map(Tensor.is_neg, tensors))
    return ordinary and all(compress(map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors)))


class PersistentOperation:
    """Does what `spec` describes, each time on tensors that `fit` the example `tensors`.

    Nothing is checked again, so the caller promises `plain` CPU or CUDA tensors of real numbers,
    which do not overlap and which nobody will touch meanwhile. The examples are contiguous. So are
    later ones, except that in an allreduce `on_one_gpu` their axes may be stored in any order.
    """

    def __init__(
        self, spec: Spec, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
    ) -> None:
        self.name = name
        self._process_set = process_set
        self._ranks: tuple[int, ...] = ()  # Those that the pattern's direct call was made for.
        self._pattern = Request(spec, name)
        self._last_fit: bytes | None = None
        self._lengths = list(map(Tensor.numel, tensors))
        self._dtypes = list(map(_DTYPE, tensors))
        self._devices = list(map(Tensor.get_device, tensors))
        uniform = len(set(self._dtypes)) == len(set(self._devices)) == 1
        self.on_one_gpu = uniform and tensors[0].is_cuda
        if self.on_one_gpu and spec.kind == "allreduce" and spec.op != "adasum" and not spec.result:
            self._pattern.layout = PaddedList(tensors).layout

    @staticmethod
    def allreduce(
        tensors: Sequence[Tensor],
        name: str,
        process_set: ProcessSet,
        op: Op,
        prescale: float = 1.0,
        postscale: float = 1.0,
        **fields: Any,
    ) -> "PersistentOperation":
        """`fields` are those of `Spec`."""
        spec = reduction_spec("allreduce", tensors, op, prescale, postscale, **fields)
        return PersistentOperation(spec, tensors, name, process_set)

    def fits(self, tensors: list[Tensor]) -> bool:
        """Whether they are `plain`, and have the lengths, dtypes and devices of the examples."""
        if (layouts := layouts_of(tensors)) and layouts == self._last_fit:
            return not any(map(Tensor.is_neg, tensors))
        fits = (
            plain(tensors)
            and list(map(Tensor.numel, tensors)) == self._lengths
            and list(map(_DTYPE, tensors)) == self._dtypes
            and list(map(Tensor.get_device, tensors)) == self._devices
        )
        self._last_fit = layouts if fits else None
        return fits

    def start(
        self,
        tensors: Sequence[Tensor],
        context: Context = None,
        *,
        outputs: Sequence[Tensor] | None = None,
        blocking: bool = False,
        flags: Flags | None = None,
        residual: Residual | None = None,
    ) -> Handle[None]:
        """Without `outputs` it works in place. Either way, autograd is not told of the change.

        In an allreduce `on_one_gpu`, `flags` will tell which of `tensors` were not finite.
        A reduction at 8 or 4 bits needs a `residual`.
        """
        pattern = self._pattern
        engine = self._process_set._engine or self._process_set._require(pattern.spec.kind)
        if engine.ranks is not self._ranks:  # An elastic job's process sets outlive their groups.
            self._ranks, pattern.direct = engine.ranks, direct_call(pattern.spec, engine.ranks)
        request = pattern.again(self.name, tensors, outputs or tensors, context)
        request.flags, request.residual = flags, residual
        engine.submit(request, background=not blocking)
        return Handle(engine, request, type(None), blocking)


class RepeatedCall(PersistentOperation):
    """The operation of a public call on one tensor, which also provides the call's result."""

    def __init__(
        self, first: Request, tensor: Tensor, process_set: ProcessSet, in_place: bool
    ) -> None:
        super().__init__(spec := first.spec, [tensor], None, process_set)
        self._engine = engine = process_set._require(spec.kind)
        self._gathers = spec.kind == "allgather"
        if self._gathers:  # Expect equal rows. If they differ, the engine replaces the output.
            shape = tensor.shape[0] * engine.size, *tensor.shape[1:]
            spec = spec._replace(forms=((shape, tensor.dtype, "cpu"),))
        else:
            shape = tuple(first.outputs[0].shape)
        self._direct = self._pattern.direct = direct_call(spec, engine.ranks)
        self._allocate: Callable[[Tensor], Tensor] | None = None
        if not in_place and spec.root == engine.ranks[engine.position]:
            self._allocate = Tensor.clone
        elif not in_place:
            same = shape == tensor.shape
            self._allocate = torch.empty_like if same else methodcaller("new_empty", shape)

    def run(self, tensor: Tensor, name: str | None) -> Tensor:
        if self._allocate:
            # The call of `lasting` would cost a few percent of a small allreduce.
            inference = torch.is_inference_mode_enabled()
            target = lasting(self._allocate, tensor) if inference else self._allocate(tensor)
        else:
            bump_versions((target := tensor,))
        if request := self._engine.run_or_submit(self._pattern, name, tensor, target):
            return Handle(self._engine, request, lambda: self._result(request, target), True).wait()
        return target

    def submit(self, tensor: Tensor, name: str | None) -> Handle[Tensor]:
        inputs = outputs = [tensor.data]
        if self._allocate:
            outputs = [target := lasting(self._allocate, tensor)]
        else:
            bump_versions((target := tensor,))
        self._engine.submit(request := self._pattern.again(name, inputs, outputs, None))
        return Handle(self._engine, request, lambda: self._result(request, target))

    def _result(self, request: Request, target: Tensor) -> Tensor:
        if not self._gathers:
            return target
        (result,) = request.outputs  # While rows differ, the direct call would only cost time.
        self._pattern.direct = self._direct if result.shape == target.shape else None
        return result


def recall(
    verb: object, tensor: Any, process_set: ProcessSet, options: tuple[Any, ...]
) -> "RepeatedCall | tuple[Any, ...] | None":
    """The operation of an earlier call like this one; or else a key to `remember` this one by;
    or None if it needs more than a persistent operation does, such as a copy or a gradient.

    Every attribute read here costs a few percent of a small allreduce.
    """
    if is_dynamo_compiling() or type(tensor) is not Tensor or tensor.requires_grad:
        return None
    if not (engine := process_set._engine) or not (form := form_of(tensor)) or tensor.is_neg():
        return None
    key = verb, form, options
    try:
        found: RepeatedCall | tuple[Any, ...] = engine.repeated.get(key, key)
    except (RuntimeError, TypeError):  # The ordinary call has words for whatever this is.
        return None
    return found


def remember(
    key: tuple[Any, ...], first: Request, tensor: Tensor, process_set: ProcessSet, in_place: bool
) -> None:
    """Cache the operation of the ordinary call that has submitted `first`, if it can recur."""
    engine = process_set._engine
    constant = all(isinstance(option, _CONSTANTS) for option in key[-1])
    if not (engine and constant and tensor.dtype in native.DTYPES) or tensor.is_complex():
        return
    small = tensor.is_cpu and tensor.nbytes * engine.size <= _MOST_GUESSED_BYTES
    if first.spec.kind == "allgather" and not (small and tensor.dim()):
        return
    if len(engine.repeated) >= _MOST_CACHED:
        engine.repeated.clear()
    engine.repeated[key] = RepeatedCall(first, tensor, process_set, in_place)
