"""Runs a loader's reads in PyTorch's worker processes, which live exactly as long as their rank.

A scheduler sends its stop signal to every process of a job. The rank then needs its workers to
finish the step and save, so they ignore the signal.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import forkserver, resource_tracker
from typing import Any

import psutil
import torch
from torch.utils import data
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from roundel._data.loading.seeding import keeping_globals

_STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
_PR_SET_PDEATHSIG = 1
_fork_server = forkserver.ForkServer()  # It starts only if that start method is in use.


class Workers:
    """Calls `read(task)` for each task: in this process, or in `loader.num_workers` others.

    Results come in the tasks' order, and task number k goes to worker k modulo their number.
    """

    def __init__(self, read: Callable[[Any], Any], loader: data.DataLoader[Any]) -> None:
        self._tasks = _Tasks()
        self._generator = torch.Generator()  # Or PyTorch would draw from the global one.
        self._inner = data.DataLoader(
            _Calls(read),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            generator=self._generator,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )
        self._prepare = functools.partial(_prepare, loader.dataset, loader.worker_init_fn)

    def run(self, tasks: Iterator[Any], seed: int) -> Iterator[Any]:
        """`seed` decides `get_worker_info().seed`."""
        self._tasks.current = tasks
        self._generator.manual_seed(seed)
        with torch.device("cpu"):  # The generator's, whatever the script's default device is.
            results = self._start() if self._inner.num_workers else iter(self._inner)
        for result in results:
            yield result
            if self._inner.persistent_workers and self._tasks.current is not tasks:
                raise RuntimeError(
                    "DataLoader: another pass over this loader has taken its persistent workers. "
                    "Make a second loader for that pass."
                )

    def _start(self) -> Iterator[Any]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._inner.worker_init_fn = functools.partial(self._prepare, os.getpid(), on_main_thread)
        if (self._inner.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            with _stop_signals_held():  # Started later, it would let them through again.
                resource_tracker.ensure_running()
        # A new worker inherits the holding of the signals, until it can ignore them.
        with _stop_signals_held(), _own_fork_server():
            results: Any = iter(self._inner)
        for worker in results._workers:
            worker._popen.terminate = functools.partial(_kill, weakref.ref(results), worker.pid)
        return results


class _Tasks:
    """A sampler whose contents can be replaced, since persistent workers keep theirs."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


class _Calls(data.Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, task: Any) -> Any:
        with keeping_globals():
            return self._read(task)


def _unchanged(result: Any) -> Any:
    return result


@contextlib.contextmanager
def _stop_signals_held() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _own_fork_server() -> Iterator[None]:
    """Keep the loader's workers off the fork server that the rest of the program shares.

    A worker ends with its server, so that must hold the stop signals too. Its other children
    would then hold them for good.
    """
    shared = forkserver.connect_to_new_process
    _fork_server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    forkserver.connect_to_new_process = _fork_server.connect_to_new_process
    try:
        yield
    finally:
        forkserver.connect_to_new_process = shared


def _kill(results: Callable[[], Any], pid: int) -> None:
    """Replaces the SIGTERM with which PyTorch and `multiprocessing` end a worker."""
    if (iterator := results()) is not None and iterator._worker_pids_set:
        iterator._worker_pids_set = False
        _remove_worker_pids(id(iterator))  # Or PyTorch would report the kill as a crash.
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _prepare(
    dataset: Any,
    worker_init_fn: Callable[[int], None] | None,
    rank_pid: int,
    on_main_thread: bool,
    worker_id: int,
) -> None:
    """Runs first in each worker."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    # Linux can end even a worker that holds the GIL, but does so when the starting thread ends.
    if sys.platform == "linux" and on_main_thread and os.getppid() == rank_pid:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_exit_after, args=[rank_pid], daemon=True).start()
    object.__setattr__(data.get_worker_info(), "dataset", dataset)  # The user's, not `_Calls`.
    if worker_init_fn:
        worker_init_fn(worker_id)


def _exit_after(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        while rank.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(0)
