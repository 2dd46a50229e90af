"""A data loader's base class, and a mixin that makes it load ahead."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

__all__ = ["AsyncDataLoaderMixin", "BaseDataLoader"]


class BaseDataLoader:
    """A subclass defines `__len__` and `_iterate`, and may define `_process_batch`.

    Example:
        class Squares(BaseDataLoader):
            def __len__(self):
                return 10

            def _iterate(self):
                return (n * n for n in range(10))
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__().")

    def _iterate(self) -> Iterable[Any]:
        """The batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define _iterate().")

    def _process_batch(self, batch: Any) -> Any:
        """Change a batch just before it is used, in the thread that uses it."""
        return batch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)


class _End(NamedTuple):
    """The last item of an epoch's queue."""

    error: BaseException | None = None


class _Epoch:
    """A thread that puts the batches of one epoch into a queue."""

    def __init__(self, iterate: Callable[[], Iterable[Any]], size: int) -> None:
        self.batches: queue.Queue[Any] = queue.Queue(size)
        self.closed = False
        self._thread = threading.Thread(target=self._load, args=[iterate], daemon=True)
        self._thread.start()

    def _load(self, iterate: Callable[[], Iterable[Any]]) -> None:
        end = _End()
        try:
            for batch in iterate():
                self.batches.put(batch)
                if self.closed:
                    break
        except BaseException as error:
            end = _End(error)
        self.batches.put(end)

    def close(self) -> None:
        self.closed = True
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self.batches.get(timeout=0.01)
        with contextlib.suppress(queue.Full):
            self.batches.put_nowait(_End())  # Another thread may be waiting for a batch.


class AsyncDataLoaderMixin:
    """Runs a `BaseDataLoader`'s `_iterate` on a thread. List it first among the base classes.

    An error of that thread is raised by the loop, after the batches that came before it. A loop
    that is left early loses no batch: the next one goes on with the same epoch.

    Args:
        async_loader_queue_size: How many batches to load ahead. With 0, there is no thread.
        debug_data_loader: Has no effect.
        *args: For the next base class.
        **kwargs: For the next base class.

    Example:
        class AsyncSquares(AsyncDataLoaderMixin, Squares):
            pass

        loader = AsyncSquares(async_loader_queue_size=4)
        print(sum(loader))
        loader.close_async_loader()
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self.__epoch: _Epoch | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if self.async_loader_queue_size <= 0:
            yield from map(self._process_batch, self._iterate())
            return
        epoch = self.__epoch = self.__epoch or _Epoch(self._iterate, self.async_loader_queue_size)
        while not epoch.closed:
            if isinstance(item := epoch.batches.get(), _End):
                self.__epoch = None
                if item.error:
                    raise item.error
                return
            yield self._process_batch(item)

    def close_async_loader(self) -> None:
        """Stop the thread, and drop the batches that it has loaded."""
        epoch, self.__epoch = self.__epoch, None
        if epoch:
            epoch.close()
