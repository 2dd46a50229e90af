"""Horovod's framework-neutral elastic classes, over `roundel.elastic`."""

import abc
from collections.abc import Callable
from typing import Any, TypeVar

from roundel import broadcast_object, elastic, rank
from roundel._adapter.runtime import elastic_loop

__all__ = ["ObjectState", "State", "run_fn"]

T = TypeVar("T")


class State(elastic.State):
    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        elastic.State.__init__(self)
        self._bcast_object, self._rank = bcast_object, get_rank


class ObjectState(elastic.ObjectState, State):
    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        State.__init__(self, bcast_object, get_rank)
        elastic.ObjectState.__init__(self, **kwargs)

    def _broadcast(self, values: dict[str, Any]) -> dict[str, Any]:
        shared: dict[str, Any] = self._bcast_object(values)
        return shared


class VariableState(ObjectState):
    """A framework's variables, and any further values, which become attributes."""

    def __init__(self, **kwargs: Any) -> None:
        self._save_variables()
        super().__init__(bcast_object=broadcast_object, get_rank=rank, **kwargs)

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        self._restore_variables()
        super().restore()

    def sync(self) -> None:
        self._broadcast_variables()
        self._save_variables()
        super().sync()

    @abc.abstractmethod
    def _save_variables(self) -> None: ...

    @abc.abstractmethod
    def _restore_variables(self) -> None: ...

    @abc.abstractmethod
    def _broadcast_variables(self) -> None: ...


def run_fn(func: Callable[..., T], reset: Callable[[], object]) -> Callable[..., T]:
    """Like `roundel.elastic.run`, with `reset` to leave the job and join the next."""
    return elastic_loop(func, reset)
