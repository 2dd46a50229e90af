"""The result of an operation that may still be running."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from roundel._engine.engine import Engine
from roundel._engine.request import Request

T = TypeVar("T")
U = TypeVar("U")


class Handle(Generic[T]):
    """An operation that may still be running. The `_async` calls return one.

    Leave the operation's tensors alone until it is done. It goes on whether or not you wait for it,
    and only the rank that holds a handle uses it.

    Example:
        ```python
        handle = roundel.allreduce_async(counts, op=roundel.Sum)
        ...  # other work
        total = handle.wait()
        ```
    """

    def __init__(
        self, engine: Engine, request: Request, finish: Callable[[], T], blocking: bool = False
    ) -> None:
        self._engine = engine
        self._request = request
        self._finish: Callable[[], T] | None = finish
        self._blocking = blocking  # The caller waits at once, and so drives the operation itself.
        self._result: Any = None

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        request = self._request
        if (done := self._engine.poll(request)) and request.fence:
            request.fence.follow(request)
        return done

    def wait(self) -> T:
        """Return the result, or raise the operation's error. It can be called again.

        With CUDA tensors, it is the current stream that waits for the data, and not the host.
        """
        request = self._request
        try:
            if self._finish:
                self._engine.wait(request, blocking_call=self._blocking)
        finally:
            if request.fence and request.done:
                request.fence.follow(request)
        if finish := self._finish:
            self._result, self._finish = finish(), None
        result: T = self._result
        return result

    def _wait_unless_awaited(self) -> bool:
        """`wait`, unless a peer needs another operation from this rank. Returns whether it did."""
        if done := self._engine.wait_unless_awaited(self._request):
            self.wait()
        return done

    def _then(self, convert: Callable[[T], U]) -> "Handle[U]":
        """A handle to use instead of this one, whose result has been through `convert`."""
        finish = self._finish
        assert finish is not None
        return Handle(self._engine, self._request, lambda: convert(finish()), self._blocking)


def poll(handle: Handle[Any]) -> bool:
    """Whether the operation of `handle` is over. This is `handle.done()`, by Horovod's name."""
    return handle.done()


def synchronize(handle: Handle[T]) -> T:
    """Wait for the operation of `handle`. This is `handle.wait()`, by Horovod's name."""
    return handle.wait()
