"""Sends values from a rank to the `callbacks` that the driver gave `run` or `execute`."""

from typing import Any

import ray

__all__ = ["log"]

_mailbox: Any = None


class _Mailbox:
    """An actor of its own, since the ranks' actors are busy while they train."""

    def __init__(self) -> None:
        self._items: list[Any] = []

    def put(self, item: Any) -> None:
        self._items.append(item)

    def take(self) -> list[Any]:
        items, self._items = self._items, []
        return items


def log(info_dict: Any) -> bool:
    """Hand `info_dict` to each callback. Returns False if the present call has none."""
    if _mailbox is None:
        return False
    ray.get(_mailbox.put.remote(info_dict))
    return True
