"""Requests spelled out as JSON: to explain a mismatch, or so that a joined rank can stand in."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from roundel._engine.request import CAPTURING, DETERMINISTIC, Request, Spec
from roundel._errors import MismatchError, by_rank, name_ranks
from roundel._kernels import native
from roundel._kernels.residual import Residual

Description = dict[str, Any]

_SAME_CALLS = "Make the same calls on every rank, or give different operations different names."
_SAME_ARGUMENTS = "Pass the same value on every rank."
_FIELDS = {
    "op": "ops",
    "root": "root ranks",
    "prescale": "prescale factors",
    "postscale": "postscale factors",
    "wire": "compressions",
    "result": "result dtypes",
    "rows": "row counts",
}
_MODES = {
    DETERMINISTIC: (
        "settings of torch.use_deterministic_algorithms",
        "That setting chooses how GPUs add up, so make it the same on every rank.",
    ),
    CAPTURING: (
        "states of CUDA graph capture",
        "A collective that one rank captures in a graph must be captured by all of them.",
    ),
}


def _text(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def describe(request: Request) -> Description:
    spec = request.spec
    return spec._asdict() | {
        "forms": [(shape, _text(dtype), device) for shape, dtype, device in spec.forms],
        "wire": _text(spec.wire),
        "result": _text(spec.result),
        "name": request.name,
        "context": request.context or {},
        "modes": request.modes,
    }


def _shape(form: list[Any]) -> str:
    axes = ["*" if length is None else str(length) for length in form[0]]
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})"


def explain_mismatch(label: str, described: Mapping[int, Description]) -> MismatchError:
    """Name the first thing on which the ranks differ, with each rank's value."""

    def differing(what: str, pick: Any, advice: str, where: str = "") -> MismatchError | None:
        values = {rank: str(pick(d)) for rank, d in described.items()}
        if len(set(values.values())) == 1:
            return None
        headline = f"{label} has different {what} across ranks{where}."
        return MismatchError(f"{headline}\n{by_rank(values)}\n{advice}")

    def differences() -> Any:
        yield differing("kinds of operation", lambda d: d["kind"], _SAME_CALLS)
        first = next(iter(described.values()))
        for mode, (what, advice) in _MODES.items():
            yield differing(what, lambda d, m=mode: "on" if m in d["modes"] else "off", advice)
        for key in first["context"]:
            advice = "One rank has skipped or repeated something that the others have not."
            yield differing(f"values of {key}", lambda d, k=key: d["context"].get(k), advice)
        yield differing("numbers of tensors", lambda d: len(d["forms"]), _SAME_CALLS)
        advice = "Build the same model on every rank, or give different tensors different names."
        for i in range(len(first["forms"])):
            where = f", in tensor {i}" if len(first["forms"]) > 1 else ""
            if first["labels"]:
                yield differing("tensors", lambda d, i=i: d["labels"][i : i + 1], advice, where)
                where = f', in "{first["labels"][i]}"'
            yield differing("shapes", lambda d, i=i: _shape(d["forms"][i]), advice, where)
            cast = "Cast the tensor to one dtype on every rank."
            yield differing("dtypes", lambda d, i=i: d["forms"][i][1], cast, where)
            move = "Move the tensor to roundel.device() on every rank."
            yield differing("devices", lambda d, i=i: d["forms"][i][2], move, where)
        for field, what in _FIELDS.items():
            yield differing(what, lambda d, f=field: d[f], _SAME_ARGUMENTS)
        yield differing("divisors under join", lambda d: d["under_join"], _SAME_CALLS)
        yield differing("callers", lambda d: (d["context"], d["labels"]), _SAME_CALLS)
        yield MismatchError(f"{label} differs across ranks.\n{_SAME_CALLS}")

    error: MismatchError = next(filter(None, differences()))
    return error


def refuse_under_join(label: str, d: Description, joined: list[int]) -> MismatchError | None:
    """The error for an operation that cannot do without the ranks that are in join()."""
    if CAPTURING in d["modes"] or d["kind"] == "graph_replay":
        return MismatchError(
            f"{label} cannot run while some ranks are in join(): {name_ranks(joined)}.\n"
            "They can take no part in a CUDA graph. Give every rank the same number of batches."
        )
    scaled_product = d["op"] == "product" and d["prescale"] != 1
    if d["kind"] == "barrier" or (d["under_join"] and not scaled_product):
        return None
    return MismatchError(
        f"{label} cannot run while some ranks are in join(): {name_ranks(joined)}.\n"
        "Only allreduce and barrier can (a Product without a prescale factor). "
        "Move this call before the first rank runs out of data, or after join()."
    )


def _neutral(op: str | None, prescale: float, dtype: torch.dtype) -> float:
    """The value that leaves a reduction as it is."""
    if op not in ("min", "max"):
        return int(op == "product")
    highest = (op == "min") == (prescale >= 0)
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return (math.inf if highest else -math.inf) if prescale else 0
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def stand_in(d: Description, key: int, devices: Mapping[str, torch.device]) -> Request:
    """What a rank in join() contributes to an operation of the others."""
    forms = tuple((tuple(shape), getattr(torch, dtype), kind) for shape, dtype, kind in d["forms"])
    spec = Spec(
        **{field: d[field] for field in ("kind", "op", "prescale", "postscale", "under_join")},
        forms=forms,
        wire=d["wire"] and getattr(torch, d["wire"]),
        result=d["result"] and getattr(torch, d["result"]),
    )
    inputs = [
        torch.full(
            [length or 0 for length in shape],
            _neutral(spec.op, spec.prescale, dtype),
            dtype=native.arithmetic_type(dtype) if spec.op else dtype,
            device=devices[kind],
        )
        for shape, dtype, kind in forms
    ]
    request = Request(spec, d["name"], inputs, [x.to(spec.result or x.dtype) for x in inputs])
    request.key, request.modes = key, tuple(d["modes"])
    request.residual = Residual()  # It cannot know which steps are skipped, so it keeps nothing.
    return request
