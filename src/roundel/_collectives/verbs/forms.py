"""Turns a collective on a list into its blocking, async, single and grouped forms."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from roundel._collectives.handle import Handle
from roundel._collectives.persistent import RepeatedCall, recall, remember
from roundel._collectives.process_set import ProcessSet

Data = TypeVar("Data", Tensor, "np.ndarray[Any, Any]")
Starter = Callable[..., Handle[list[Any]]]
Name = str | None
Values = tuple[Any, ...]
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


class Verb:
    """The forms of the collective that `starter` starts.

    After the operation's name, each form takes a tuple of values for the `options` that are listed
    here. The `fixed` ones are added. Repeated calls skip `starter`, so for tensors that need no
    gradient it must do just what a function of `start` does.
    """

    def __init__(self, starter: Starter, options: Sequence[str] = (), **fixed: Any) -> None:
        self._starter, self._options, self._fixed = starter, options, fixed

    def run(self, tensor: Any, process_set: ProcessSet, name: Name, options: Values = ()) -> Any:
        known = recall(self, tensor, process_set, options)
        if type(known) is RepeatedCall:
            return known.run(tensor, name)
        return self._first_call(known, tensor, process_set, name, options, blocking=True)

    def start(
        self, tensor: Any, process_set: ProcessSet, name: Name, options: Values = ()
    ) -> Handle[Any]:
        known = recall(self, tensor, process_set, options)
        if type(known) is RepeatedCall:
            return known.submit(tensor, name)
        handle: Handle[Any] = self._first_call(known, tensor, process_set, name, options)
        return handle

    @eager
    def run_many(self, tensors: Iterable[Any], *arguments: Any) -> list[Any]:
        return self.start_many(tensors, *arguments, blocking=True).wait()

    @eager
    def start_many(
        self,
        tensors: Iterable[Any],
        process_set: ProcessSet,
        name: Name,
        options: Values = (),
        *,
        blocking: bool = False,
    ) -> Handle[list[Any]]:
        if isinstance(tensors, (Tensor, np.ndarray)):
            raise TypeError("A grouped call takes a list of tensors, not one tensor.")
        named = dict(zip(self._options, options, strict=True), name=name, **self._fixed)
        return self._starter(list(tensors), process_set=process_set, blocking=blocking, **named)

    @eager
    def _first_call(
        self,
        key: Any,
        tensor: Any,
        process_set: ProcessSet,
        name: Name,
        options: Values,
        blocking: bool = False,
    ) -> Any:
        handle = self.start_many([tensor], process_set, name, options, blocking=blocking)
        result = handle.wait()[0] if blocking else handle._then(lambda results: results[0])
        if key:
            remember(key, handle._request, tensor, process_set, self._fixed.get("in_place", False))
        return result
