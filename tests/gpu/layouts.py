"""Jobs on every GPU transport, on however many GPUs there are.

A letter stands for each rank's GPU. If the machine has too few, each letter gets an NCCL_HOSTID
instead, and real NCCL runs over the loopback interface.
"""

import os

import torch

import roundel
from roundel._job.lifecycle import current_job
from tests.support.ranks import Pool

SMALL = {"slot_bytes": 1024}  # Outboxes of 256 KB, so that a megabyte takes several chunks.
LAYOUTS = {
    "one": ("a", "one rank", None, {}),
    "ipc2": ("aa", "CUDA IPC", None, {}),
    "ipc4": ("aaaa", "CUDA IPC", None, SMALL),
    "nccl2": ("ab", "NCCL", None, {}),
    "nccl4": ("abcd", "NCCL", None, {"slot_bytes": 4096}),
    "both": ("abab", "CUDA IPC under NCCL", None, SMALL),
    "halves": ("abc", "NCCL", None, {"gpu_algorithm": "nccl"}),
    "hosts": ("abcd", "NCCL by hosts", "xxyy", {}),
    "unequal": ("abc", "NCCL by hosts", "xyx", {"slot_bytes": 4096}),
    "ordered": ("abcd", "NCCL by hosts", "xxyy", {"gpu_algorithm": "ordered"}),
    "staged": ("aa", "host memory", None, {"shared_memory": 0}),
}


def choose_gpu(gpus):
    index, count = ord(gpus[roundel.rank()]) - ord("a"), torch.cuda.device_count()
    if count < len(set(gpus)):
        os.environ["NCCL_HOSTID"] = f"host{index}"
    torch.cuda.set_device(index % count)
    return torch.device("cuda", index % count)


def transport():
    return current_job("test").world.executor.comm_stream.connection.name


def algorithm():
    """The one in effect."""
    job = current_job("test")
    shared = job.world.executor.comm_stream.connection.sums_in_order
    return "ordered" if shared else job.settings.gpu_algorithm


def _connect(gpus, expected):
    device = choose_gpu(gpus)
    assert roundel.allreduce(torch.ones(1, device="cuda")).item() == 1
    assert roundel.device() == device
    assert transport() == expected


def start(pool, name, hosts=None, **more):
    """NCCL reads its host id once, so a pool can serve one layout only."""
    gpus, expected, usual_hosts, settings = LAYOUTS[name]
    job = pool.job(hosts or usual_hosts or len(gpus), **settings | more)
    job.run(_connect, gpus, expected)
    return job


class Standing:
    """A job that lasts from test to test, since a CUDA context takes seconds to make."""

    def __init__(self, name):
        self.pool, self._name, self._job = Pool(), name, None

    def job(self):
        if not (self._job and self._job.healthy):
            self._job = start(self.pool, self._name)
        return self._job


def delay(seconds=0.3):
    """Keep the current stream busy."""
    torch.cuda._sleep(int(seconds * 2e9))


def captured(function, warm_up=1):
    """A graph of `function`, and what it returned at the capture."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_up):
            function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result
