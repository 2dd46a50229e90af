"""Gets back the error of a collective that failed inside a graph.

TensorFlow and JAX keep only its text, and raise an error of their own. An elastic job has to
know which kind it was.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from roundel import RoundelError

T = TypeVar("T")

# Several operations of a graph may fail, and the framework reports any one of them.
_recent: collections.deque[tuple[type[RoundelError], str]] = collections.deque(maxlen=4096)


def recording_errors(work: Callable[..., T]) -> Callable[..., T]:
    def wrapper(*args: Any) -> T:
        try:
            return work(*args)
        except RoundelError as error:
            _recent.append((type(error), str(error)))  # Its traceback would keep tensors alive.
            raise

    return wrapper


def with_original_errors(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, raising Roundel's error wherever a framework has wrapped one."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> T:
        try:
            return function(*args, **kwargs)
        except RoundelError:
            raise
        except Exception as error:
            text = str(error)
            for kind, message in reversed(list(_recent)):
                if message.partition("\n")[0] in text:
                    _recent.clear()
                    raise kind(message) from error
            raise

    return wrapper
