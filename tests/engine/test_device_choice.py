"""Which GPU a rank takes, and what carries a group's data, on faked hardware."""

import threading

import pytest
import torch

from roundel._engine.cuda.connection import GpuInfo, crowding
from roundel._engine.cuda.device import RankDevice
from roundel._transport.cuda.topology import Topology
from roundel.nn._data_parallel.threads import ReplicaThreads


@pytest.mark.parametrize(
    ("gpus", "hosts", "hierarchical", "name"),
    [
        ("a", "x", None, "one rank"),
        ("aaaa", "xxxx", True, "CUDA IPC"),
        ("abcd", "xxxx", True, "NCCL"),
        ("abcd", "xxyy", False, "NCCL"),
        ("abcd", "wxyz", True, "NCCL"),
        ("abcd", "xxyy", None, "NCCL by hosts"),
        ("abab", "xxxx", None, "CUDA IPC under NCCL"),
        ("aabc", "xxxy", True, "CUDA IPC under NCCL"),
    ],
)
def test_the_transport_follows_the_topology(gpus, hosts, hierarchical, name):
    assert Topology.of(gpus, hosts, hierarchical).name == name


class FakeCuda(threading.local):
    current = 0

    def __init__(self, opened):
        self.opened = opened

    def set_device(self, index):
        self.current = index
        self.opened.add(index)


@pytest.fixture
def host_with(monkeypatch):
    def install(count):
        fake = FakeCuda(set())
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(fake.opened))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: fake.current)
        monkeypatch.setattr(torch.cuda, "set_device", fake.set_device)
        return fake

    return install


@pytest.mark.parametrize(("visible", "local_rank", "index"), [(4, 2, 2), (1, 3, 0), (2, 5, 1)])
def test_a_rank_opens_its_own_gpu_and_no_other(host_with, visible, local_rank, index):
    cuda = host_with(visible)
    assert RankDevice(local_rank).device() == torch.device("cuda", index)
    assert cuda.opened == {index} and cuda.current == index


def test_the_scripts_own_choice_holds_on_every_thread(host_with):
    cuda, rank_device, seen = host_with(4), RankDevice(1), []
    torch.cuda.set_device(3)
    assert rank_device.device().index == 3
    thread = threading.Thread(target=lambda: seen.append(rank_device.settle().index))
    thread.start()
    thread.join()
    assert seen == [3] and cuda.opened == {3}


@pytest.mark.parametrize(("scripts", "index"), [(0, 1), (3, 3)])
def test_a_replica_of_data_parallel_chooses_nothing(host_with, scripts, index):
    cuda, rank_device = host_with(4), RankDevice(1)
    torch.cuda.set_device(scripts)

    def replica():
        torch.cuda.set_device(2)
        return rank_device.device().index, cuda.current

    assert ReplicaThreads([replica], str).run() == [(index, 2)]
    assert rank_device.device().index == cuda.current == index


def test_the_first_collective_settles_it(host_with):
    cuda, rank_device = host_with(4), RankDevice(1)
    assert (
        rank_device.settle(0).index
        == rank_device.settle(2).index
        == rank_device.device().index
        == 0
    )
    assert not cuda.opened


def test_without_a_gpu(host_with):
    host_with(0)
    assert RankDevice(1).device() == torch.device("cpu")
    with pytest.raises(RuntimeError, match="has no GPU"):
        RankDevice(1).settle()


def test_sharing_a_gpu_while_others_idle_gets_a_warning():
    def warning(gpus, visible):
        return crowding([0, 1, 2], "xxx", [GpuInfo(gpu, visible, None, None) for gpu in gpus])

    assert "ranks 0, 2 share the GPU a, although x has 4" in warning("aba", 4)
    assert warning("abc", 4) is warning("aba", 2) is warning("aaa", 1) is None
