"""A `ProcessGroup` whose methods are Roundel's collectives. Their signatures are PyTorch's."""

# mypy: disable-error-code="override, assignment"

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._c10d.pairs import Pair
from roundel._c10d.session import Session
from roundel._c10d.work import HeldWork, Work
from roundel._collectives import shortcut, start
from roundel._collectives.handle import Handle
from roundel._training.internals import called_by_ddp

_OPS = {"SUM": "sum", "AVG": "average", "MIN": "min", "MAX": "max", "PRODUCT": "product"}


def _reduction(options: Any) -> tuple[str, float]:
    """The op and its prescale factor."""
    op: Any = getattr(options, "reduceOp", dist.ReduceOp(dist.ReduceOp.SUM))
    if op.op.name == "PREMUL_SUM":
        return "sum", float(op.__getstate__()[1])
    if op.op.name not in _OPS:
        raise ValueError(f"The roundel back end has no {op.op.name}. Use one of {', '.join(_OPS)}.")
    return _OPS[op.op.name], 1.0


def _fill(targets: Sequence[Tensor], results: Sequence[Tensor], what: str) -> None:
    for target, result in zip(targets, results, strict=True):
        if (target.numel(), target.dtype) != (result.numel(), result.dtype):
            raise ValueError(
                f"{what} gives {result.numel()} elements of {result.dtype}, but the output has "
                f"{target.numel()} of {target.dtype}."
            )
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(result.view(target.shape))


def _flat(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().reshape(-1) for tensor in tensors]


class ProcessGroupRoundel(dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._name, self._description = options.group_id, ""
        self._undelivered: list[Work] = []
        self._pairs: dict[int, Pair] = {}
        self._session: Session
        if ranks := options.global_ranks_in_group:
            world = dist.group.WORLD
            if not isinstance(world, ProcessGroupRoundel):
                raise ValueError('A "roundel" subgroup needs init_process_group("roundel").')
            self._session = world._session
            self._set = self._session.open(self._name, ranks)
        else:
            timeout = options.timeout.total_seconds()
            self._session = Session(options.store, self.rank(), self.size(), timeout)
            self._set = self._session.world
        self._ranks = self._set._require("init_process_group").ranks

    def getBackendName(self) -> str:
        return "roundel"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False)

    def shutdown(self) -> None:
        if self._set is self._session.world:
            return self._session.close()
        for members in [self._set, *(pair.members for pair in self._pairs.values())]:
            self._session.leave(members)

    def abort(self) -> None:
        self._session.close("aborted its process group")

    def _how(self, options: Any) -> dict[str, Any]:
        return {"process_set": self._set, "blocking": not getattr(options, "asyncOp", True)}

    def _work(
        self,
        handle: Handle[Any],
        outputs: Sequence[Tensor],
        deliver: Callable[[Any], None] | None = None,
    ) -> Work:
        work = Work(handle._then(deliver) if deliver else handle, list(outputs))
        if handle._blocking:
            work.wait()
        elif deliver:
            self._undelivered = [w for w in self._undelivered if not w.is_delivered()] + [work]
        return work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        (op, factor), how = _reduction(opts), self._how(opts)
        if how["blocking"] and len(tensors) == 1:
            done = shortcut.allreduce(tensors[0], True, op, None, factor, 1.0, self._set, "active")
            if done is not None:
                return Work(None, tensors)
        held = tensors[0].is_cpu and called_by_ddp() and self._session.holds_buckets()
        how["blocking"] |= held
        handle = start.allreduce(tensors, op=op, prescale=factor, in_place=True, **how)
        return HeldWork(handle, tensors) if held else self._work(handle, tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (op, factor), root = _reduction(opts), opts.rootRank
        handle = start.allreduce(
            tensors,
            op=op,
            prescale=factor,
            in_place=root == self.rank(),
            context={"dst": root},
            **self._how(opts),
        )
        return self._work(handle, tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        root = self._ranks[opts.rootRank]
        return self._work(start.broadcast(tensors, root, in_place=True, **self._how(opts)), tensors)

    def barrier(self, opts: Any = None) -> Work:
        # Programs take a barrier to complete the async calls before it, as it does over Gloo.
        while self._undelivered and not getattr(opts, "asyncOp", True):
            self._undelivered.pop(0).wait()
        return self._work(start.barrier(**self._how(opts)), [])

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        def deliver(outcome: Any) -> None:
            for targets, joined, counts in zip(outputs, *outcome, strict=True):
                _fill(targets, joined.split(list(counts)), "all_gather")

        handle = start.allgather(_flat(inputs), **self._how(opts))
        return self._work(handle, [target for row in outputs for target in row], deliver)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        sizes = str([tensor.numel() for tensor in inputs])
        handle = start.allgather(_flat(inputs), context={"numel": sizes}, **self._how(opts))
        return self._work(handle, outputs, lambda got: _fill(outputs, got[0], "all_gather"))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def _scatter_reduced(
        self, outputs: list[Tensor], inputs: list[Tensor], rows: list[int] | None, opts: Any
    ) -> Work:
        op, factor = _reduction(opts)
        handle = start.reducescatter(inputs, op=op, prescale=factor, rows=rows, **self._how(opts))
        return self._work(handle, outputs, lambda got: _fill(outputs, got, "reduce_scatter"))

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        parts = _flat(inputs[0])
        return self._scatter_reduced(outputs, [torch.cat(parts)], [*map(len, parts)], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self._scatter_reduced(outputs, _flat(inputs), None, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        rows: list[int],
        opts: Any = None,
    ) -> Work:
        def deliver(outcome: Any) -> None:
            if output_rows and outcome[1] != list(output_rows):
                raise ValueError(
                    f"all_to_all_single: output_split_sizes is {list(output_rows)}, but the "
                    f"ranks sent {outcome[1]} rows."
                )
            _fill([output], outcome[:1], "all_to_all_single")

        return self._work(
            start.alltoall(tensor, rows or None, **self._how(opts)), [output], deliver
        )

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
        return Work(self._pairs[peer].transfer(tensors, self._ranks[sender], tag), tensors)

    def send(self, tensors: list[Tensor], receiver: int, tag: int) -> Work:
        return self._transfer(tensors, receiver, self.rank(), tag)

    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> Work:
        return self._transfer(tensors, sender, sender, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise ValueError("The roundel back end, like NCCL, needs to know the sender: pass src.")

    # The names that PyTorch used before 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
