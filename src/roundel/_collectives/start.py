"""Starts collectives on lists of tensors or arrays. The public verbs and the adapters build on it.

Each function checks its arguments, submits one request and returns a handle. None of them knows
of autograd. With `blocking`, the caller promises to wait at once. `context` is as in `Request`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from roundel._collectives import staging
from roundel._collectives.compression import Cast, Compression, Compressor, check_compressor
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Average, Op, op_name
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._engine.engine import Engine
from roundel._engine.request import JOIN_KEY, Form, Request, Spec
from roundel._errors import name_ranks
from roundel._transport.tensor_list import even_counts

T = TypeVar("T")
Context = dict[str, int | str] | None


def _submit(engine: Engine, request: Request, finish: Callable[[], T], blocking: bool) -> Handle[T]:
    engine.executor.comm_stream.admit(request)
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
    tensors: list[Tensor], compression: Compressor
) -> tuple[list[Tensor], torch.dtype | None, Callable[[list[Tensor]], list[Tensor]]]:
    """What to reduce, what it may travel as, and how to restore the results."""
    if isinstance(compression, Cast):
        return tensors, compression.dtype, lambda results: results
    check_compressor(compression)
    pairs = [compression.compress(tensor.detach()) for tensor in tensors]

    def restore(results: list[Tensor]) -> list[Tensor]:
        return [compression.decompress(r, ctx) for r, (_, ctx) in zip(results, pairs, strict=True)]

    return [staging.as_tensor(small, "compress()") for small, _ in pairs], None, restore


def _unshared(tensors: list[Tensor]) -> list[Tensor]:
    """Copy those that overlap an earlier one, which a pass in place would read half reduced."""
    reach, result = 0, list(tensors)
    for address, index in sorted((t.data_ptr(), i) for i, t in enumerate(tensors)):
        if address < reach:
            result[index] = tensors[index].clone()
        else:
            reach = address + tensors[index].nbytes
    return result


def allreduce(
    values: Sequence[Any],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Compressor = Compression.none,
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
        staging.check_writable(values, "allreduce_")
    tensors, wire, restore = _compressed(originals, compression)
    spec = reduction_spec("allreduce", tensors, op, prescale, postscale, wire=wire, **fields)
    inputs = [staging.packed(tensor, for_arithmetic=True) for tensor in tensors]
    direct = in_place and tensors is originals and result is None
    if direct:
        outputs = inputs = _unshared(inputs) if len(inputs) > 1 else inputs
    else:
        outputs = [torch.empty_like(tensor, dtype=result) for tensor in inputs]

    def finish() -> list[Any]:
        results = outputs
        if not direct:
            pairs = zip(tensors, outputs, strict=True)
            results = restore([staging.shaped_like(t, out, result or t.dtype) for t, out in pairs])
        if not in_place:
            return list(map(staging.like, values, results))
        for value, reduced in zip(values, results, strict=True):
            staging.write_back(value, reduced)
        return list(values)

    return _submit(engine, Request(spec, name, inputs, outputs, context=context), finish, blocking)


def reducescatter(
    values: Sequence[Any],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
    rows: Sequence[int] | None = None,
    result: torch.dtype | None = None,
    context: Context = None,
    blocking: bool = False,
) -> Handle[list[Any]]:
    """`rows` gives each rank's share of axis 0, which is otherwise cut evenly."""
    engine = process_set._require("reducescatter")
    originals = [staging.as_tensor(value, "reducescatter") for value in values]
    tensors, wire, restore = _compressed(originals, compression)
    size = len(engine.ranks)
    for tensor in tensors:
        if tensor.dim() == 0:
            raise ValueError("reducescatter cuts axis 0, and a scalar has none. Use allreduce.")
        if rows is not None:
            _check_splits("reducescatter", rows, len(tensor), size)
    fields = {"wire": wire, "result": result, "rows": None if rows is None else tuple(rows)}
    spec = reduction_spec("reducescatter", tensors, op, prescale, postscale, **fields)
    inputs = [staging.packed(tensor, for_arithmetic=True) for tensor in tensors]
    shares = [(rows or even_counts(len(x), size))[engine.position] for x in inputs]
    outputs = [
        x.new_empty((share, *x.shape[1:]), dtype=result)
        for x, share in zip(inputs, shares, strict=True)
    ]

    def finish() -> list[Any]:
        results = [out.to(result or t.dtype) for t, out in zip(tensors, outputs, strict=True)]
        return list(map(staging.like, values, restore(results)))

    return _submit(engine, Request(spec, name, inputs, outputs, context=context), finish, blocking)


def allgather(
    values: Sequence[Any],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    skip_joined: bool = False,
    context: Context = None,
    blocking: bool = False,
) -> Handle[tuple[list[Any], list[Sequence[int]]]]:
    """The handle gives the results, and for each the number of rows that came from each rank.

    A scalar counts as one row. With `skip_joined`, ranks in join() give no rows.
    """
    engine = process_set._require("allgather")
    inputs = [staging.packed(staging.as_tensor(value, "allgather")) for value in values]
    inputs = [tensor if tensor.dim() else tensor.view(1) for tensor in inputs]
    spec = Spec(
        "allgather", _forms(inputs, ragged=True), under_join="active" if skip_joined else None
    )
    request = Request(spec, name, inputs, context=context)

    def finish() -> tuple[list[Any], list[Sequence[int]]]:
        return list(map(staging.like, values, request.outputs)), request.answer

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
        staging.check_writable(() if sending else values, "broadcast_")
        outputs = [staging.packed(tensor) for tensor in tensors]
    elif sending:
        outputs = [staging.packed(tensor).clone() for tensor in tensors]
    else:
        outputs = [tensor.new_empty(tensor.shape) for tensor in tensors]

    def finish() -> list[Any]:
        if not in_place:
            results = [
                staging.shaped_like(t, o, t.dtype) for t, o in zip(tensors, outputs, strict=True)
            ]
            return list(map(staging.like, values, results))
        if not sending:
            for value, output in zip(values, outputs, strict=True):
                staging.write_back(value, output)
        return list(values)

    spec = Spec("broadcast", _forms(tensors), root=root, labels=labels)
    return _submit(engine, Request(spec, name, (), outputs, context=context), finish, blocking)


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
        raise ValueError("alltoall cuts axis 0, and a scalar has none.")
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
    request = Request(spec, name, [tensor], splits=counts, context=context)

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
