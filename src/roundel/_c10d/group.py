"""A `ProcessGroup` whose methods are Roundel's collectives. Their signatures are PyTorch's."""

# mypy: disable-error-code="override, assignment"

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._c10d.ddp import DdpSteps
from roundel._c10d.pairs import Pair
from roundel._c10d.session import Session
from roundel._c10d.work import HeldWork, Work
from roundel._collectives import sparse, staging, start
from roundel._collectives.handle import Handle
from roundel._collectives.verbs.forms import Verb
from roundel._training.internals import called_by_ddp, in_gradient_hook
from roundel._transport.tensor_list import even_counts

_Op: Any = dist.ReduceOp
_OPS = {_Op.SUM: "sum", _Op.AVG: "average", _Op.MIN: "min", _Op.MAX: "max", _Op.PRODUCT: "product"}
_BITWISE = {_Op.BAND: "min", _Op.BOR: "max", _Op.BXOR: "sum"}
_MOST_UNFINISHED = 16
_MOST_COPIED_BYTES = 1 << 18  # Up to here, copying a result costs less than checking its target.
_allreduce_ = Verb(start.allreduce, ("op",), in_place=True)
_reducescatter = Verb(start.reducescatter, ("op",))


class _Bits:
    """A compressor that gives each bit a byte, so that an ordinary op does a bitwise one's work."""

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        if tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(f"BAND, BOR and BXOR take integers and bools, not {tensor.dtype}.")
        shifts = torch.arange(8, dtype=torch.uint8, device=tensor.device)
        octets = tensor.contiguous().unsqueeze(-1).view(torch.uint8)
        return octets.unsqueeze(-1) >> shifts & 1, (shifts, tensor.dtype)

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor:
        shifts, dtype = ctx
        return ((tensor & 1) << shifts).sum(-1, dtype=torch.uint8).view(dtype).squeeze(-1)


def _reduction(options: Any) -> dict[str, Any]:
    """The arguments for a reduction. `options` are PyTorch's, or its op alone, or None."""
    op: Any = getattr(options, "reduceOp", options) or _Op.SUM
    if (kind := getattr(op, "op", op)) in _OPS:
        return {"op": _OPS[kind]}
    if kind in _BITWISE:
        return {"op": _BITWISE[kind], "compression": _Bits()}
    if kind.name == "PREMUL_SUM":
        return {"op": "sum", "prescale": float(op.__getstate__()[1])}
    return {"op": kind.name}


def _in_async_save() -> bool:
    return threading.current_thread().name.startswith("AsyncCheckpointExecutor")


def _plain_op(options: Any) -> str | None:
    """The op of a blocking reduction that needs no other argument. Such calls are cached."""
    if getattr(options, "asyncOp", True) or _in_async_save():
        return None
    return _OPS.get(options.reduceOp.op)


def _data(tensor: Tensor) -> Tensor:
    """An alias with its own version counter: PyTorch's back ends write unseen by autograd."""
    wait = getattr(tensor, "trigger_wait", None)  # It came from a functional collective.
    return (wait() if wait else tensor).data


def _target(output: Tensor, source: Tensor, numel: int, own_offset: int | None = None) -> Tensor:
    """A flat view of `output` if a result can be written straight into it, or else a buffer.

    The two tensors may overlap only if `source` begins `own_offset` bytes into `output`.
    """
    data = _data(output)
    offset = source.data_ptr() - data.data_ptr()
    safe = offset == own_offset or not -source.nbytes < offset < data.nbytes
    fits = (data.numel(), data.dtype, data.device) == (numel, source.dtype, source.device)
    return data.view(-1) if safe and fits and data.is_contiguous() else source.new_empty(numel)


def _fill(targets: Sequence[Tensor], results: Sequence[Tensor], what: str) -> None:
    for target, result in zip(targets, results, strict=True):
        if (target.numel(), target.dtype) != (result.numel(), result.dtype):
            raise ValueError(
                f"{what} gives {result.numel()} elements of {result.dtype}, but the output has "
                f"{target.numel()} of {target.dtype}."
            )
        staging.write_back([_data(target)], [result.view(target.shape)])


def _replace(targets: Sequence[Tensor], results: list[Tensor]) -> None:
    """Put sparse results in `targets` themselves, since an alias would not see new entries."""
    for target, result in zip(targets, results, strict=True):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(result)


def _flat(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_data(tensor).reshape(-1) for tensor in tensors]


class ProcessGroupRoundel(dist.ProcessGroup):
    _device_types = (torch.device("cpu"), torch.device("cuda"))

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._name: str = options.group_id
        self._unfinished: dict[Work, None] = {}  # Async collectives, oldest first.
        # DDP's join keeps an allreduce of one number in C++, which does not keep a Work alive.
        self._scalars: deque[Work] = deque(maxlen=_MOST_UNFINISHED)
        self._coalesced: list[Work] | None = None  # The messages of a coalescing block.
        self._checkpoint_calls = itertools.count()
        self._pairs: dict[int, Pair] = {}
        if isinstance(world := dist.group.WORLD, ProcessGroupRoundel):
            self._session: Session = world._session
            self._set = self._session.open(self._name, options.global_ranks_in_group)
        else:
            self._session = Session(options)
            self._set = self._session.world
        engine = self._set._require("init_process_group")
        self._ranks = engine.ranks
        self._ddp = DdpSteps(self._session.job.watchdog, engine)

    def getBackendName(self) -> str:
        return "roundel"

    def getGroupName(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False)

    def shutdown(self) -> None:
        if self._set is self._session.world:
            self._session.job.close()  # That closes its subgroups and pairs too.
        self._session.leave(self._set)
        for pair in self._pairs.values():
            if pair.members.done() and not pair.members.exception():
                self._session.leave(pair.members.result())

    def abort(self) -> None:
        self._session.job.close("aborted its process group")

    def _how(self, options: Any) -> dict[str, Any]:
        how = {"process_set": self._set, "blocking": not getattr(options, "asyncOp", True)}
        # Unnamed calls pair up in order, but those of `dcp.async_save` race with the training's.
        if _in_async_save():
            how["name"] = f"call {next(self._checkpoint_calls)} of async_save"
        return how

    def _work(
        self,
        handle: Handle[Any],
        outputs: Sequence[Tensor],
        deliver: Callable[[Any], None] | None = None,
    ) -> Work:
        started = handle._then(deliver) if deliver else handle
        if handle._blocking:
            started.wait()
            return Work((), list(outputs))
        if len(self._unfinished) > _MOST_UNFINISHED:  # Let go of those that nobody waits for.
            [*self._unfinished, started][0].done()
        work = Work([started], list(outputs))
        work.listed_in, self._unfinished[work] = self._unfinished, None
        if outputs and outputs[0].numel() == 1:
            self._scalars.append(work)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls go on starting at once. Coalescing only gives them one `Work`."""
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        messages, self._coalesced = self._coalesced or [], None
        return Work([*self._unfinished, *messages], [])

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if len(tensors) == 1 and (plain := _plain_op(opts)) and not tensors[0].is_sparse:
            _allreduce_.run(_data(tensors[0]), self._set, None, (plain,))
            return Work((), tensors)
        data, how = [*map(_data, tensors)], _reduction(op or opts) | self._how(opts)
        if not how["blocking"] and in_gradient_hook() and data[0].is_floating_point():
            self._ddp.before_bucket(data[0])
        held = data[0].is_cpu and called_by_ddp() and self._session.holds_buckets()
        how["blocking"] |= held
        handle: Handle[Any]
        if data[0].is_sparse:
            handle = sparse.allreduce(data, **how)._then(lambda sums: _replace(tensors, sums))
        else:
            handle = start.allreduce(data, in_place=True, **how)
        return HeldWork(handle, tensors) if held else self._work(handle, tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        root, how = opts.rootRank, _reduction(opts) | self._how(opts)
        data = [*map(_data, tensors)]
        handle = start.allreduce(data, in_place=root == self.rank(), context={"dst": root}, **how)
        return self._work(handle, tensors)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root = self._ranks[getattr(opts, "rootRank", opts or root)]
        handle = start.broadcast([*map(_data, tensors)], root, in_place=True, **self._how(opts))
        return self._work(handle, tensors)

    def barrier(self, opts: Any = None) -> Work:
        """It completes the async collectives before it, as Gloo's does."""
        how = self._how(opts)
        if blocking := how["blocking"]:  # A thread that drives the operation cannot time out.
            how["blocking"] = opts.timeout.total_seconds() <= 0
        handle = start.barrier(**how)
        if how["blocking"] and not self._unfinished:
            return self._work(handle, [])
        work = Work([handle, *self._unfinished], [])
        if blocking:
            work.wait(opts.timeout)
        return work

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def deliver(outcome: Any) -> None:
            for targets, joined, counts in zip(outputs, *outcome, strict=True):
                _fill(targets, joined.split(list(counts)), "all_gather")

        handle = start.allgather(_flat(inputs), **self._how(opts))
        return self._work(handle, [target for row in outputs for target in row], deliver)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, whereas `allgather` has one for each input."""
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs := _flat(inputs), strict=True)
        targets = [_target(y, x, len(x) * self.size(), x.nbytes * self.rank()) for y, x in pairs]
        handle = start.allgather(inputs, outputs=targets, **self._how(opts))
        return self._work(handle, outputs, lambda _: _fill(outputs, targets, "all_gather"))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        parts, how = _flat(inputs[0]), _reduction(opts) | self._how(opts)
        handle = start.reducescatter([torch.cat(parts)], rows=[*map(len, parts)], **how)
        return self._work(handle, outputs, lambda got: _fill(outputs, got, "reduce_scatter"))

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs := _flat(inputs), strict=True)
        targets = [_target(y, x, even_counts(len(x), self.size())[self.rank()]) for y, x in pairs]
        handle = start.reducescatter(inputs, outputs=targets, **_reduction(opts), **self._how(opts))
        return self._work(handle, outputs, lambda _: _fill(outputs, targets, "reduce_scatter"))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        if tensor.is_cpu and output.nbytes <= _MOST_COPIED_BYTES and (op := _plain_op(opts)):
            shard = _reducescatter.run(_data(tensor).reshape(-1), self._set, None, (op,))
            _fill([output], [shard], "reduce_scatter")
            return Work((), [output])
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, expected: list[int], rows: list[int], opts: Any = None
    ) -> Work:
        def deliver(outcome: Any) -> None:
            if expected and outcome[1] != list(expected):
                raise ValueError(
                    f"all_to_all_single: output_split_sizes is {list(expected)}, but the "
                    f"ranks sent {outcome[1]} rows."
                )
            _fill([output], outcome[:1], "all_to_all_single")

        handle = start.alltoall(_data(tensor), rows or None, **self._how(opts))
        return self._work(handle, [output], deliver)

    def _exchange(
        self, outgoing: dict[int, Tensor], incoming: dict[int, Tensor], what: str, opts: Any
    ) -> Work:
        """Send and receive at most one tensor for each position in the group."""
        parts = _flat(list(outgoing.values()))
        tensor = torch.cat(parts) if parts else next(iter(incoming.values())).new_empty(0)
        splits = [outgoing[peer].numel() if peer in outgoing else 0 for peer in range(self.size())]

        def deliver(outcome: Any) -> None:
            shards = outcome[0].split(outcome[1])
            _fill(list(incoming.values()), [shards[peer] for peer in incoming], what)

        context: dict[str, int | str] = {"the call": what, "root": getattr(opts, "rootRank", 0)}
        handle = start.alltoall(tensor, splits, context=context, **self._how(opts))
        return self._work(handle, list(incoming.values()), deliver)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._exchange(dict(enumerate(inputs)), dict(enumerate(outputs)), "all_to_all", opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        incoming = dict(enumerate(outputs[0] if outputs else []))
        return self._exchange({opts.rootRank: inputs[0]}, incoming, "gather", opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        outgoing = dict(enumerate(inputs[0] if inputs else []))
        return self._exchange(outgoing, {opts.rootRank: outputs[0]}, "scatter", opts)

    def _transfer(self, tensors: list[Tensor], peer: int, sender: int, tag: int) -> Work:
        if peer == self.rank() or not 0 <= peer < self.size():
            raise ValueError(f"Rank {self.rank()} of {self.size()} cannot pair with rank {peer}.")
        if peer not in self._pairs:
            ranks = sorted([self._ranks[peer], self._ranks[self.rank()]])
            self._pairs[peer] = Pair(self._session, f"pair in {self._name}", ranks)
        flat = _flat(tensors)  # Only the numbers of elements need agree, as pipelining assumes.
        fill = (lambda got: _fill(tensors, got, "recv")) if sender == peer else list
        started = self._pairs[peer].transfer(flat, self._ranks[sender], tag, fill)
        work = Work([started], tensors)
        work.sender = sender
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def send(self, tensors: list[Tensor], receiver: int, tag: int) -> Work:
        return self._transfer(tensors, receiver, self.rank(), tag)

    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> Work:
        return self._transfer(tensors, sender, sender, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        if self.size() != 2:
            raise ValueError("The roundel back end, like NCCL, needs to know the sender: pass src.")
        return self.recv(tensors, 1 - self.rank(), tag)

    # The names that PyTorch used before 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
