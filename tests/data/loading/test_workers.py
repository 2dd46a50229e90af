"""The lives of the loader's worker processes."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import pytest
from torch.utils.data import get_worker_info

from roundel import DataLoader
from tests.support.launcher import is_gone, wait_until
from tests.support.loading import Stream, forked

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


class Pids:
    """Each sample is the reader's process id. From `stuck` on, a read holds the GIL for ever."""

    def __init__(self, stuck=None):
        self.stuck = stuck

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.stuck is not None and index >= self.stuck:
            ctypes.PyDLL(None).sleep(600)
        return os.getpid()


def test_workers_outlive_signals_to_the_whole_group_even_while_they_start(fresh_ranks):
    def work():
        os.setpgid(0, 0)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)

        def send():
            for number in STOP_SIGNALS:
                os.killpg(0, number)

        os.register_at_fork(after_in_parent=send)
        pids = []
        for pid in DataLoader(Pids(), batch_size=None, **forked(2)):
            pids.append(pid)
            send()
        return pids

    (pids,) = fresh_ranks(1).run(work)
    assert len(pids) == 12 and len(set(pids)) == 2 and all(map(is_gone, pids))


@pytest.mark.parametrize("in_thread", [False, True], ids=["stuck", "started by a thread"])
def test_workers_end_when_their_rank_is_killed(fresh_ranks, in_thread):
    def work():
        dataset = Pids(None if in_thread else 4)
        sys.batches = batches = iter(DataLoader(dataset, batch_size=None, **forked(2)))
        if in_thread:
            (thread := threading.Thread(target=next, args=[batches])).start()
            thread.join()
            return {next(batches) for _ in range(9)}
        return {next(batches), next(batches)}

    job = fresh_ranks(1)
    (pids,) = job.run(work)
    assert not any(map(is_gone, pids))
    job.workers[0].process.kill()
    wait_until(lambda: all(map(is_gone, pids)))


PROGRAM = """
import multiprocessing, os, signal, sys, time, roundel
from tests.data.loading.test_workers import STOP_SIGNALS, Pids

if __name__ == "__main__":
    roundel.init()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    options = {"multiprocessing_context": sys.argv[1], "persistent_workers": True}
    loader = roundel.DataLoader(Pids(stuck=9), batch_size=None, num_workers=1, **options)
    batches = iter(loader)
    for _ in range(8):
        pid = next(batches)
        for number in STOP_SIGNALS:
            os.killpg(0, number)
    # The program's other children still heed SIGTERM, or the exit would wait for this one.
    context = multiprocessing.get_context("forkserver")
    context.Process(target=time.sleep, args=[600], daemon=True).start()
    print(pid)
    sys.exit(143)
"""


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_script_exits_quietly_while_a_worker_is_stuck(tmp_path, method):
    (tmp_path / "train.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, tmp_path / "train.py", method],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (143, "") and is_gone(int(done.stdout))


def test_worker_init_fn_sees_the_users_data_set_and_errors_reach_the_loop(alone):
    def narrow(_):
        get_worker_info().dataset.numbers = [5]

    loader = DataLoader(Stream(range(9)), 2, worker_init_fn=narrow, **forked(1))
    assert [numbers.tolist() for numbers, _ in loader] == [[5]]
    with pytest.raises(IndexError, match="out of range"):
        list(DataLoader([1], 1, sampler=[3], num_workers=1))


def test_persistent_workers_serve_every_epoch_but_one_pass_at_a_time(alone):
    loader = DataLoader(Pids(), batch_size=None, num_workers=2, persistent_workers=True)
    assert len({*loader, *loader}) == 2
    with pytest.raises(RuntimeError, match="another pass"):
        list(zip(loader, loader, strict=True))
