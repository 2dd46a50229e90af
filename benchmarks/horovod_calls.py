"""Times small calls of horovod.torch. It runs unchanged on Horovod and on Roundel.

horovodrun -np 2 python benchmarks/horovod_calls.py
"""

import importlib.util
import statistics
import time

import torch

import horovod.torch as hvd

ROUNDS, CALLS = 15, 100


def main():
    hvd.init()
    torch.set_num_threads(1)
    x = torch.ones(1024)
    calls = {
        "hvd.allreduce": lambda: hvd.allreduce(x),
        "hvd.allreduce_async_ and synchronize": lambda: hvd.synchronize(hvd.allreduce_async_(x)),
        "hvd.allgather": lambda: hvd.allgather(x),
        "hvd.broadcast_": lambda: hvd.broadcast_(x, 0),
    }
    if importlib.util.find_spec("roundel"):
        import roundel

        calls["roundel.allreduce"] = lambda: roundel.allreduce(x)
    seconds = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            hvd.barrier()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            seconds[name].append((time.perf_counter() - began) / CALLS)
    if hvd.rank() == 0:
        for name, times in seconds.items():
            print(f"{name:40} {statistics.median(times) * 1e6:8.1f} µs")


if __name__ == "__main__":
    main()
