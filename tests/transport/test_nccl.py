"""How NCCL is called, against a stand-in for its library. tests/gpu has the real one."""

import ctypes
import os
import sys
import threading
import time
from unittest import mock

import pytest
import torch

import roundel
from roundel._transport.cuda import driver, nccl

IN_PROGRESS, SYSTEM_ERROR = 7, 2


@pytest.fixture
def library(monkeypatch):
    """Its calls succeed, and its communicator is in the state `library.state`."""
    fake = mock.Mock(state=0)
    for name in ("ncclCommInitRankConfig", "ncclAllReduce"):
        getattr(fake, name).return_value = IN_PROGRESS
    fake.ncclGetErrorString.return_value, fake.ncclGetLastError.return_value = (
        b"system",
        b"no route",
    )
    fake.ncclCommGetAsyncError = lambda _, state: setattr(state._obj, "value", fake.state)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: setattr(fake, "file", name) or fake)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)  # There may be no driver.
    driver._api.cache_clear()
    yield fake
    nccl._library.cache_clear()
    driver._api.cache_clear()


def connect(timeout=60):
    return nccl.Communicator("00" * 128, 0, 2, timeout)


def test_connecting_does_not_block_and_ends_with_a_timeout_or_nccls_reason(library):
    library.state, communicator = IN_PROGRESS, connect(0.02)
    assert library.ncclCommInitRankConfig.call_args.args[-1]._obj.blocking == 0
    with pytest.raises(nccl.ConnectTimeout, match="ROUNDEL_START_TIMEOUT"):
        communicator.wait()
    library.state = SYSTEM_ERROR
    with pytest.raises(ConnectionError, match="NCCL: system: no route"):
        communicator.wait()


def test_an_abort_ends_a_wait_but_never_meets_a_thread_inside_nccl(library):
    communicator, events = connect(), []

    def slow_call(*_):
        library.state = IN_PROGRESS
        threading.Thread(target=communicator.abort).start()
        time.sleep(0.05)
        events.append("the call returned")

    library.ncclAllReduce = slow_call
    library.ncclCommAbort = lambda _: events.append("abort")
    for _ in range(2):
        with pytest.raises(ConnectionError, match="aborted"):
            communicator.allreduce(torch.ones(1), torch.ones(1), "sum")
    communicator.close()
    communicator.join(5)
    assert events == ["the call returned", "abort"] and not library.ncclCommDestroy.called


def test_rocm_is_asked_by_its_own_names(library, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert nccl.missing() is None and library.file == "librccl.so"
    library.hipMalloc = lambda address, size: setattr(address._obj, "value", size.value + 1)
    assert driver.call("cuMemAlloc", 2**40) == 2**40 + 1 and library.file == "libamdhip64.so"
    library.hipFree.return_value = 1
    with pytest.raises(OSError):
        driver.call("cuMemFree", 8)


@pytest.mark.parametrize(
    ("variable", "conf", "expected"),
    [
        (None, "# NCCL_SOCKET_IFNAME=ib0\nNCCL_DEBUG=WARN\n", "=lo"),
        (None, "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==ib0\n", None),
        ("^docker", "", "^docker"),
    ],
)
def test_the_sites_interface_is_left_alone(monkeypatch, tmp_path, variable, conf, expected):
    (path := tmp_path / "nccl.conf").write_text(conf)
    monkeypatch.setenv("NCCL_CONF_FILE", str(path))
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    if variable:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", variable)
    with nccl.preferring("lo"):
        assert os.environ.get("NCCL_SOCKET_IFNAME") == expected
    assert os.environ.get("NCCL_SOCKET_IFNAME") == variable


def test_the_algorithm_is_compared_at_init(ranks):
    def work(rank):
        os.environ["ROUNDEL_GPU_ALGORITHM"] = ["auto", "ordered"][rank]
        with pytest.raises(roundel.StartupError, match=r"(?s)GPU_ALGORITHM.*rank 1: +ordered"):
            roundel.init()

    ranks(2, init=False).run(work, pass_rank=True)
