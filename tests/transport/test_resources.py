"""Memory, sockets, and what happens without shared memory or the core."""

import ctypes
import errno
import gc
import os
import resource
import signal

import psutil
import pytest
import torch

import roundel
from roundel import _memfd
from roundel._kernels import native
from roundel._settings import Settings
from tests.support.logs import warnings_of


def too_small():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))


def no_memfd():
    def refuse(*_):
        ctypes.set_errno(errno.EPERM)
        return -1

    _memfd._call = refuse
    vars(os).pop("memfd_create", None)


def hidden_processes():
    os.readlink = lambda path: "/some/other/file"


def no_core():
    native.missing = "the native core was not built"
    del native.core


@pytest.mark.parametrize(
    ("damage", "victim", "words"),
    [
        (too_small, 0, "cannot reserve 1,576,960 bytes"),
        (no_memfd, 0, "memfd_create: Operation not permitted"),
        (hidden_processes, 2, "cannot see each other's processes"),
        (no_core, 1, "not built"),
    ],
)
def test_gloo_serves_with_one_log_line(fresh_ranks, damage, victim, words):
    def work(rank):
        if rank == victim:
            damage()
        lines = warnings_of(roundel.init)
        own = torch.full((100_003,), 1.0 + rank).half()
        assert roundel.allreduce(own).unique().tolist() == [2]
        assert roundel.allreduce(torch.tensor([-rank, 7])).tolist() == [-1, 7]
        assert roundel.allgather_object(roundel.local_rank()) == [0, 1, 2]
        return lines

    (line,), *others = fresh_ranks(3, init=False).run(work, pass_rank=True)
    assert "ranks 0-2 use Gloo" in line and words in line
    assert others == [[], []]


def test_a_python_without_memfd_create_has_shared_memory(fresh_ranks):
    """conda's builds are such."""

    def work():
        vars(os).pop("memfd_create", None)
        roundel.init()
        total = roundel.allreduce(torch.tensor(roundel.rank() + 1), op=roundel.Sum).item()
        return total, roundel.global_process_set._engine.segment is not None

    assert fresh_ranks(2, init=False).run(work) == [(3, True)] * 2


def test_a_segment_that_is_too_short_is_refused_and_not_mapped():
    fd = _memfd.create("short")
    os.ftruncate(fd, 100)
    with pytest.raises(OSError, match="bytes needed"):
        native.core.Segment(fd, 0, 2, 64, False)
    os.close(fd)


def test_a_one_host_job_listens_on_loopback_only(fresh_ranks):
    """A process that other tests have used may still hold one of PyTorch's stores."""

    def work():
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return {connection.laddr.ip for connection in listening}

    assert fresh_ranks(2).run(work) == [set(), set()]
    assert fresh_ranks(2, shared_memory=0).run(work) == [{"127.0.0.1"}] * 2


def peak_growth(call):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the high-water mark.
    before = psutil.Process().memory_info().rss
    call()
    with open("/proc/self/status") as file:
        return next(int(row.split()[1]) for row in file if "VmHWM" in row) * 1024 - before


@pytest.mark.parametrize(("layout", "most"), [(2, 2**21), ("aabb", 2**24)])
def test_scratch_memory_does_not_grow_with_the_tensor(ranks, layout, most):
    def work():
        def exchange(tensor):
            roundel.broadcast_(roundel.allreduce_(tensor), 1)

        large = torch.ones(2**25)
        exchange(large[: 2**21])
        return peak_growth(lambda: exchange(large))

    assert max(ranks(layout).run(work)) < most


def test_a_hundred_thousand_operations_leak_nothing(ranks):
    def work():
        x, process = torch.ones(16), psutil.Process()

        def run(count, tag):
            for i in range(count // 10):
                for _ in range(6):
                    roundel.allreduce(x)
                roundel.allreduce(x, name=f"{tag}{i}")
                roundel.allreduce_async(x, name=f"never waited for {tag}{i}")
                roundel.allgather(x)
                roundel.broadcast_(x, i % 2)
            roundel.global_process_set._engine.repeated.clear()  # It holds up to 1,024 calls.
            gc.collect()
            return len(gc.get_objects()), process.memory_info().rss, process.num_fds()

        before, after = run(12_000, "warm"), run(100_000, "run")
        return [late - early for early, late in zip(before, after, strict=True)]

    for objects, memory, descriptors in ranks(2).run(work):
        assert objects < 100 and memory < 2**21 and descriptors == 0


def test_settings_prefer_roundels_name_and_explain_a_bad_value():
    environ = {"HOROVOD_PEER_TIMEOUT": "9", "HOROVOD_LOG_LEVEL": " INFO", "ROUNDEL_RANK": ""}
    settings = Settings.from_environment(environ | {"ROUNDEL_PEER_TIMEOUT": "2.5"})
    assert (settings.peer_timeout, settings.log_level, settings.rank) == (2.5, "info", None)
    assert Settings.from_environment({"HOROVOD_GLOO_TIMEOUT_SECONDS": "90"}).peer_timeout == 90
    for name, value in [("SLOT_BYTES", "1"), ("PEER_TIMEOUT", "nan"), ("DEBUG", "2"), ("ISA", "x")]:
        with pytest.raises(ValueError, match=f"HOROVOD_{name} is '{value}', but must be"):
            Settings.from_environment({f"HOROVOD_{name}": value})
