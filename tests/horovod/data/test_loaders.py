import itertools
import threading

import pytest

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


class Loader(BaseDataLoader):
    def __init__(self, batches):
        self.batches, self.loaded_by, self.used_by = batches, set(), set()

    def _iterate(self):
        self.loaded_by.add(threading.current_thread())
        yield from self.batches()

    def _process_batch(self, batch):
        self.used_by.add(threading.current_thread())
        return [batch]


class AsyncLoader(AsyncDataLoaderMixin, Loader):
    pass


@pytest.mark.parametrize("ahead", [0, 1, 64])
def test_every_epoch_has_the_batches_of_the_plain_loader(ahead):
    batches = [0, None, ValueError("only a batch"), (), *range(100)]
    loader = AsyncLoader(async_loader_queue_size=ahead, batches=lambda: batches)
    for _ in range(3):
        assert [*iter(loader)] == [*iter(Loader(lambda: batches))] == [[b] for b in batches]
    assert loader.used_by == {threading.current_thread()}
    assert (loader.loaded_by == loader.used_by) == (ahead == 0)
    loader.close_async_loader()


def test_an_error_comes_after_the_batches_before_it():
    loader = AsyncLoader(batches=lambda: (1 / n for n in (1, 2, 0)))
    for _ in range(2):
        batches = iter(loader)
        assert [next(batches), next(batches)] == [[1], [0.5]]
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_a_loop_that_is_left_goes_on_and_closing_ends_an_endless_loader():
    loader = AsyncLoader(2, batches=itertools.count)
    assert [*itertools.islice(loader, 2), *itertools.islice(loader, 2)] == [[0], [1], [2], [3]]
    unfinished = iter(loader)
    assert next(unfinished) == [4]
    loader.close_async_loader()
    assert not any(thread.is_alive() for thread in loader.loaded_by)
    assert list(unfinished) == []
    assert next(iter(loader)) == [0]
    loader.close_async_loader()


def test_a_missing_method_is_named():
    with pytest.raises(NotImplementedError, match="Loader must define __len__"):
        len(Loader(list))
    with pytest.raises(NotImplementedError, match="_iterate"):
        next(iter(BaseDataLoader()))
