"""The average of metrics over ranks that have seen unequal numbers of samples."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat, TypeVar, overload

from torch import Tensor

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._errors import MismatchError, by_rank

Key = TypeVar("Key")


@overload
def average_metrics(
    metrics: Mapping[Key, SupportsFloat],
    *,
    count: SupportsFloat = ...,
    name: str | None = ...,
    process_set: ProcessSet = ...,
) -> dict[Key, float]: ...


@overload
def average_metrics(
    metrics: SupportsFloat,
    *,
    count: SupportsFloat = ...,
    name: str | None = ...,
    process_set: ProcessSet = ...,
) -> float: ...


@eager
def average_metrics(
    metrics: Any,
    *,
    count: SupportsFloat = 1,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The mean over all ranks' samples, given this rank's mean over its own `count` samples.

    `metrics` is a number, a tensor of one element, or a dict of those. Every rank of
    `process_set` must call this, or be in `join`, and all get the same floats. What a rank with
    a `count` of zero passes is ignored, so it may be NaN or an empty dict.

    Raises:
        MismatchError: On every rank, if those with samples name different metrics.
        ValueError: On every rank, if none has a sample.
    """
    process_set._require("average_metrics")
    weight = _number("count", count)
    if not 0 <= weight < math.inf:
        raise ValueError(f"average_metrics: count must be zero or more and finite, not {weight}.")
    offers = gather_objects(
        (weight, _floats(metrics)) if weight else None, name, process_set, skip_joined=True
    )
    offers = {rank: offer for rank, offer in offers.items() if offer}
    if not offers:
        raise ValueError(
            "average_metrics: count is zero on every rank, so there is nothing to average. "
            "Check that the data set is not empty."
        )
    contents = {rank: _contents(means) for rank, (_, means) in offers.items()}
    if len(set(contents.values())) > 1:
        raise MismatchError(
            f"average_metrics has different metrics across ranks.\n{by_rank(contents)}\n"
            "Pass the same keys on every rank, or average those of some ranks in another call, "
            "with count=0 on the rest."
        )
    weights, means = zip(*offers.values(), strict=True)
    total = sum(weights)

    def average(values: Any) -> float:
        return float(sum(w * value for w, value in zip(weights, values, strict=True)) / total)

    if isinstance(means[0], dict):
        return {key: average(own[key] for own in means) for key in means[0]}
    return average(means)


def _floats(metrics: Any) -> float | dict[Any, float]:
    if isinstance(metrics, Mapping):
        return {key: _number(f"{key!r:.80}", value) for key, value in metrics.items()}
    return _number("the metric", metrics)


def _contents(means: float | dict[Any, float]) -> str:
    if isinstance(means, dict):
        return "{" + ", ".join(sorted(map(repr, means))) + "}"
    return "a single number"


def _number(what: str, value: Any) -> float:
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(shape) != 1:
        raise ValueError(
            f"average_metrics: {what} must be one number, but has shape {shape}. "
            "Pass its mean, and the number of samples as count."
        )
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"average_metrics: {what} must be a number, not {value!r:.80}.")
    return float(value.item() if shape or isinstance(value, Tensor) else value)  # type: ignore[attr-defined]
