"""Turns a collective on a list into its blocking, async, single and grouped forms."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from roundel._collectives.handle import Handle

Data = TypeVar("Data", Tensor, "np.ndarray[Any, Any]")
Verb = Callable[..., Handle[list[Any]]]
P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` out of `function`, importing the compiler only if it is in use."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            result: T = torch.compiler.disable(function)(*args, **kwargs)
            return result
        return function(*args, **kwargs)

    return wrapper


def _group(values: Iterable[Any]) -> list[Any]:
    if isinstance(values, Tensor | np.ndarray):
        raise TypeError("A grouped call takes a list of tensors, not one tensor.")
    return list(values)


@eager
def start_many(verb: Verb, values: Iterable[Any], **options: Any) -> Handle[list[Any]]:
    return verb(_group(values), **options)


@eager
def start_one(verb: Verb, value: Any, **options: Any) -> Handle[Any]:
    return verb([value], **options)._then(lambda results: results[0])


@eager
def run_many(verb: Verb, values: Iterable[Any], **options: Any) -> list[Any]:
    return verb(_group(values), blocking=True, **options).wait()


@eager
def run_one(verb: Verb, value: Any, **options: Any) -> Any:
    return verb([value], blocking=True, **options).wait()[0]
