"""What an elastic job can roll back to, and hand to a new worker."""

import abc
import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from roundel._collectives import start
from roundel._collectives.objects import broadcast_object
from roundel._errors import HostsUpdatedInterrupt
from roundel._job import lifecycle
from roundel._rendezvous import membership


def highest(value: int, name: str) -> int:
    """The largest of the ranks' values."""
    own = torch.tensor(int(value), device="cpu")
    return int(start.allreduce([own], op="max", name=name, blocking=True).wait()[0])


class State(abc.ABC):
    """What an elastic job rolls back to after a loss, and hands to new workers.

    A subclass says how to `save`, `restore` and `sync`. Most programs use `TorchState`.
    """

    def __init__(self) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []
        self._commits = 0

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have the surviving workers call these whenever the ranks have changed, before `sync`."""
        self._reset_callbacks.extend(callbacks)

    def commit(self) -> None:
        """Save, and let workers come or go. Every rank must call this.

        Once it has returned on any rank, the job never goes back past this point.
        """
        self._save_if_sound()
        self._commits += 1
        self.check_host_updates()

    def _save_if_sound(self) -> None:
        """A GPU runs behind the host, and what it computes after a peer's death is undefined."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start.barrier(name="elastic save", blocking=True).wait()
        self.save()

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on every rank if workers are waiting to come or go."""
        own = membership.current()
        notice = own.notice() if own and lifecycle.rank() == 0 else 0
        if notice := highest(notice, "elastic commit"):
            raise HostsUpdatedInterrupt(skip_sync=notice == membership.REMOVED)

    def on_reset(self) -> None:
        """Run `reset` and the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:  # noqa: B027
        """Adapt to a new size or rank."""

    @abc.abstractmethod
    def save(self) -> None:
        """Keep a copy in memory."""

    @abc.abstractmethod
    def restore(self) -> None:
        """Go back to the last copy."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Take rank 0's state. Every rank must call this."""


class ObjectState(State):
    """A `State` of plain values. Every rank makes one, with the same keywords.

    Args:
        **attributes: Each becomes an attribute. They are saved by value, and must be picklable.

    Raises:
        ValueError: If a keyword is the name of one of the state's methods.
    """

    def __init__(self, **attributes: Any) -> None:
        State.__init__(self)
        self._check_names(attributes)
        self._saved_state = copy.deepcopy(attributes)
        vars(self).update(attributes)

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if hasattr(self, name):
                raise ValueError(f'A state has its own "{name}". Give the value another name.')

    def save(self) -> None:
        self._saved_state = copy.deepcopy({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        """Take the values that rank 0 saved last."""
        self._saved_state = self._broadcast(self._saved_state)
        ObjectState.restore(self)

    def _broadcast(self, values: dict[str, Any]) -> dict[str, Any]:
        return broadcast_object(values, name="elastic state")
