"""Starts collectives on lists of tensors or arrays. The public verbs and the adapters build on it.

Each function checks its arguments, submits one request and returns a handle. None of them knows
of autograd. With `blocking`, the caller promises to wait at once. `context` is as in `Request`.
What is changed in place, or given as `outputs`, has its version bumped when the operation starts.
A reduction at 8 or 4 bits needs a `residual`, which any other ignores.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from roundel._collectives import staging
from roundel._collectives.compression import (
    Cast,
    Compression,
    Compressor,
    check_stateless,
    compress,
)
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Average, Op, op_name
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.staging import lasting
from roundel._engine.direct import direct_call
from roundel._engine.engine import Engine
from roundel._engine.request import JOIN_KEY, Form, Request, Spec
from roundel._engine.request import Context as Context
from roundel._errors import name_ranks
from roundel._kernels.quantize import FORMATS
from roundel._kernels.residual import Residual
from roundel._transport.tensor_list import even_counts

T = TypeVar("T")


def _submit(engine: Engine, request: Request, finish: Callable[[], T], blocking: bool) -> Handle[T]:
    if engine.segment:
        request.direct = direct_call(request.spec, engine.ranks)
    engine.submit(request, background=not blocking)
    return Handle(engine, request, finish, blocking)


def _forms(tensors: Sequence[Tensor], *, ragged: bool = False) -> tuple[Form, ...]:
    forms = [(tuple(t.shape), t.dtype, "cpu" if t.is_cpu else "cuda") for t in tensors]
    return tuple([((None, *f[0][1:]), f[1], f[2]) for f in forms] if ragged else forms)


def reduction_spec(
    kind: str, tensors: Sequence[Tensor], op: Op, prescale: float, postscale: float, **fields: Any
) -> Spec:
    """Check that the reduction has a meaning for these tensors, and describe it."""
    word = op_name(op)
    prescale, postscale = float(prescale), float(postscale)
    if not math.isfinite(prescale) or not math.isfinite(postscale):
        raise ValueError(f"{kind}: scale factors must be finite, not {prescale} and {postscale}.")
    if fields.get("wire") in FORMATS and word not in ("average", "sum"):
        raise ValueError(f"{kind}: 8 and 4 bits are for op=Average and op=Sum, not for {word}.")
    forms = _forms(tensors)
    for dtype in set(map(operator.itemgetter(1), forms)):
        if dtype == torch.bool and (word == "average" or prescale != 1 or postscale != 1):
            raise ValueError(
                f"{kind}: a bool tensor cannot be averaged or scaled. Use op=Max for 'any' or "
                "op=Min for 'all', or cast it to a number."
            )
        if dtype.is_complex and word in ("min", "max"):
            raise ValueError(f"{kind}: complex numbers have no {word}.")
        if word == "adasum" and (kind != "allreduce" or not dtype.is_floating_point):
            raise ValueError(f"{kind}: Adasum is for allreduce of floating-point tensors only.")
        if fields.get("result") and not dtype.is_floating_point:
            raise ValueError(f"{kind}: only floating-point tensors can change dtype, not {dtype}.")
    return Spec(kind, forms, word, prescale, postscale, **fields)


def _compressed(
    tensors: list[Tensor], compression: Compressor, residual: Residual | None
) -> tuple[list[Tensor], torch.dtype | None, Callable[[list[Tensor]], list[Tensor]]]:
    """What to reduce, what it may travel as, and how to restore the results."""
    if residual is None:
        check_stateless(compression)
    if isinstance(compression, Cast):
        return tensors, compression.dtype, list
    smalls, _, restore = compress([tensor.detach() for tensor in tensors], compression)
    return [staging.as_tensor(small, "compress()") for small in smalls], None, restore


def _unshared(tensors: list[Tensor]) -> list[Tensor]:
    """Copy those that overlap an earlier one, which a pass in place would read half reduced."""
    reach, result = 0, list(tensors)
    for address, index in sorted((t.data_ptr(), i) for i, t in enumerate(tensors)):
        if address < reach:
            result[index] = tensors[index].clone()
        else:
            reach = address + tensors[index].nbytes
    return result


def _given_outputs(what: str, outputs: Sequence[Any], count: int) -> list[Tensor]:
    if len(outputs) != count:
        raise ValueError(f"{what}: there are {count} tensors, but {len(outputs)} outputs.")
    tensors = [staging.as_tensor(output, what) for output in outputs]
    staging.prepare_to_write(outputs, what)
    return tensors


def _shard_shape(
    what: str, whole: Tensor, rows: Sequence[int] | None, engine: Engine
) -> tuple[int, ...]:
    """The shape of this rank's shard of `whole`: by `rows`, or else of an even split."""
    if whole.dim() == 0:
        raise ValueError(f"{what} splits axis 0, and a scalar has none. Use allreduce.")
    if rows is not None:
        _check_splits(what, rows, whole.shape[0], engine.size)
    return (rows or even_counts(whole.shape[0], engine.size))[engine.position], *whole.shape[1:]


def _check_shard(
    what: str, shard: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (shard.numel(), shard.dtype, shard.device) != (math.prod(shape), dtype, device):
        raise ValueError(
            f"{what}: this rank's shard must have {math.prod(shape)} elements of {dtype} on "
            f"{device}, but it has {shard.numel()} of {shard.dtype} on {shard.device}."
        )


def allreduce(
    values: Sequence[Any],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Compressor = Compression.none,
    residual: Residual | None = None,
    process_set: ProcessSet = global_process_set,
    in_place: bool = False,
    result: torch.dtype | None = None,
    under_join: str | None = "active",
    labels: tuple[str, ...] = (),
    context: Context = None,
    blocking: bool = False,
) -> Handle[list[Any]]:
    """`result` asks for new floating outputs in that dtype, unrounded on the way.

    `under_join` and `labels` are as in `Spec`.
    """
    engine = process_set._require("allreduce")
    fields: dict[str, Any] = {"result": result, "under_join": under_join, "labels": labels}
    originals = [staging.as_tensor(value, "allreduce") for value in values]
    if in_place:
        staging.prepare_to_write(values, "allreduce_")
    tensors, wire, restore = _compressed(originals, compression, residual)
    spec = reduction_spec("allreduce", tensors, op, prescale, postscale, wire=wire, **fields)
    inputs = [staging.packed(tensor, for_arithmetic=True) for tensor in tensors]
    overwrites = in_place and tensors is originals and result is None
    if overwrites:
        outputs = inputs = _unshared(inputs) if len(inputs) > 1 else inputs
    else:
        outputs = [lasting(torch.empty_like, tensor, dtype=result) for tensor in inputs]

    def finish() -> list[Any]:
        if overwrites:
            return staging.write_back(values, outputs)
        pairs = zip(tensors, outputs, strict=True)
        results = restore([staging.shaped_like(t, output, result) for t, output in pairs])
        if in_place:
            return staging.write_back(values, results)
        return list(map(staging.like, values, results))

    request = Request(spec, name, inputs, outputs, context)
    request.residual = residual
    return _submit(engine, request, finish, blocking)


def reducescatter(
    values: Sequence[Any],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Compressor = Compression.none,
    residual: Residual | None = None,
    process_set: ProcessSet = global_process_set,
    rows: Sequence[int] | None = None,
    result: torch.dtype | None = None,
    outputs: Sequence[Any] | None = None,
    context: Context = None,
    blocking: bool = False,
) -> Handle[list[Any]]:
    """`rows` gives each rank's share of axis 0, which is otherwise split evenly.

    `outputs` receive the shards. They may have any shapes with the right numbers of elements.
    """
    what = "reducescatter"
    engine = process_set._require(what)
    originals = [staging.as_tensor(value, what) for value in values]
    tensors, wire, restore = _compressed(originals, compression, residual)
    shapes = [_shard_shape(what, tensor, rows, engine) for tensor in tensors]
    fields = {"wire": wire, "result": result, "rows": None if rows is None else tuple(rows)}
    spec = reduction_spec(what, tensors, op, prescale, postscale, **fields)
    inputs = [staging.packed(tensor, for_arithmetic=True) for tensor in tensors]
    given = [] if outputs is None else _given_outputs(what, outputs, len(values))
    for output, whole in zip(given, originals, strict=False):
        shape = _shard_shape(what, whole, rows, engine)
        _check_shard(what, output, shape, result or whole.dtype, whole.device)
    if given and tensors is originals:
        targets = [staging.packed(output, for_arithmetic=True) for output in given]
    else:
        pairs = zip(inputs, shapes, strict=True)
        targets = [lasting(x.new_empty, shape, dtype=result) for x, shape in pairs]

    def finish() -> list[Any]:
        dtypes = [result or tensor.dtype for tensor in tensors]
        results = restore([lasting(x.to, dtype) for x, dtype in zip(targets, dtypes, strict=True)])
        if outputs:
            return staging.write_back(outputs, list(map(Tensor.reshape_as, results, given)))
        return list(map(staging.like, values, results))

    request = Request(spec, name, inputs, targets, context)
    request.residual = residual
    return _submit(engine, request, finish, blocking)


def allgather(
    values: Sequence[Any],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    skip_joined: bool = False,
    outputs: Sequence[Any] | None = None,
    rows: Sequence[int] | None = None,
    context: Context = None,
    blocking: bool = False,
) -> Handle[tuple[list[Any], list[Sequence[int]]]]:
    """The handle gives the results, and for each the number of rows that came from each rank.

    A scalar counts as one row. With `skip_joined`, ranks in join() give no rows.

    With `outputs`, this is the inverse of `reducescatter`: the ranks agree on the outputs' shapes,
    and each value has the elements of this rank's shard, by `rows` or of an even split.
    """
    engine = process_set._require("allgather")
    inputs = [staging.packed(staging.as_tensor(value, "allgather")) for value in values]
    if outputs is None:
        inputs = [tensor if tensor.dim() else tensor.view(1) for tensor in inputs]
        under_join = "active" if skip_joined else None
        spec, targets = Spec("allgather", _forms(inputs, ragged=True), under_join=under_join), []
    else:
        targets = list(map(staging.packed, _given_outputs("allgather", outputs, len(values))))
        for shard, whole in zip(inputs, targets, strict=True):
            shape = _shard_shape("allgather", whole, rows, engine)
            _check_shard("allgather", shard, shape, whole.dtype, whole.device)
        spec = Spec("allgather", _forms(targets), rows=None if rows is None else tuple(rows))
    request = Request(spec, name, inputs, targets, context)

    def finish() -> tuple[list[Any], list[Sequence[int]]]:
        if outputs is None:
            return list(map(staging.like, values, request.outputs)), request.answer
        shares = [rows or even_counts(whole.shape[0], engine.size) for whole in targets]
        return staging.write_back(outputs, targets), shares

    return _submit(engine, request, finish, blocking)


def check_root(what: str, root: int, engine: Engine) -> int:
    try:
        root = operator.index(root)
    except TypeError:
        raise TypeError(f"{what}: root_rank must be an integer, not {root!r:.80}.") from None
    if root not in engine.ranks:
        raise ValueError(f"{what}: root_rank is {root}, but there are {name_ranks(engine.ranks)}.")
    return root


def broadcast(
    values: Sequence[Any],
    root: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    in_place: bool = False,
    labels: tuple[str, ...] = (),
    context: Context = None,
    blocking: bool = False,
) -> Handle[list[Any]]:
    """`root` is a rank of the job, whatever the process set."""
    engine = process_set._require("broadcast")
    root = check_root("broadcast", root, engine)
    tensors = [staging.as_tensor(value, "broadcast") for value in values]
    sending = engine.ranks[engine.position] == root
    if in_place:
        staging.prepare_to_write(values, "broadcast_", only_reads=sending)
        outputs = [staging.packed(tensor) for tensor in tensors]
    elif sending:
        outputs = [lasting(staging.packed(tensor).clone) for tensor in tensors]
    else:
        outputs = [lasting(tensor.new_empty, tensor.shape) for tensor in tensors]

    def finish() -> list[Any]:
        if in_place:
            return list(values) if sending else staging.write_back(values, outputs)
        return list(map(staging.like, values, map(staging.shaped_like, tensors, outputs)))

    spec = Spec("broadcast", _forms(tensors), root=root, labels=labels)
    return _submit(engine, Request(spec, name, (), outputs, context), finish, blocking)


def _check_splits(what: str, splits: Sequence[int], rows: int, size: int) -> None:
    if len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(
            f"{what}: the splits {list(splits)!r:.200} must be one count for each of the {size} "
            f"ranks, none negative, that add up to the tensor's {rows} rows."
        )


def alltoall(
    value: Any,
    splits: Any = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    context: Context = None,
    blocking: bool = False,
) -> Handle[tuple[Any, list[int]]]:
    """The handle gives the result, and the number of rows that came from each rank."""
    engine = process_set._require("alltoall")
    tensor, size = staging.packed(staging.as_tensor(value, "alltoall")), len(engine.ranks)
    if tensor.dim() == 0:
        raise ValueError("alltoall splits axis 0, and a scalar has none.")
    if splits is None:
        if len(tensor) % size:
            raise ValueError(
                f"alltoall: {len(tensor)} rows do not divide among {size} ranks. Pass splits."
            )
        splits = [len(tensor) // size] * size
    try:
        counts = [*map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits)]
    except TypeError:
        raise ValueError(f"alltoall: splits must be integers, not {splits!r:.200}.") from None
    _check_splits("alltoall", counts, len(tensor), size)
    spec = Spec("alltoall", _forms([tensor], ragged=True))
    request = Request(spec, name, [tensor], context=context)
    request.splits = counts

    def finish() -> tuple[Any, list[int]]:
        return staging.like(value, request.outputs[0]), request.answer

    return _submit(engine, request, finish, blocking)


def barrier(
    *, name: str | None = None, process_set: ProcessSet = global_process_set, blocking: bool = False
) -> Handle[None]:
    engine = process_set._require("barrier")
    return _submit(engine, Request(Spec("barrier"), name), lambda: None, blocking)


def join(process_set: ProcessSet = global_process_set) -> int:
    """Stand in for the others' reductions until all have joined. Returns the last to join."""
    request = Request(Spec("join"))
    request.key = JOIN_KEY
    process_set._require("join").call(request)
    last: int = request.answer
    return last
