"""How soon a fault is reported, and what watching costs when there is none.

python -m benchmarks.watchdog
"""

import os
import signal
import time
import timeit

import torch

import roundel
from tests.support.ranks import Pool


def seconds_until_error(fault):
    """Rank 1 goes wrong while the others are in an allreduce."""
    roundel.barrier()
    began = time.monotonic()
    try:
        if roundel.rank() == 1:
            fault()
        roundel.allreduce(torch.ones(1000), name="loss")
    except roundel.RoundelError:
        return time.monotonic() - began


def idle_share():
    roundel.allreduce_async(torch.ones(1)).wait()  # Starts the background thread.
    before = time.process_time()
    time.sleep(5)
    return (time.process_time() - before) / 5


def flag_seconds():
    return timeit.timeit(roundel.global_process_set._engine._tracer.active, number=10**6) / 10**6


FAULTS = {
    "a rank is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "a rank exits early": roundel.shutdown,
    "a deadlock": lambda: roundel.barrier(name="extra"),
}


def main():
    pool = Pool()
    for layout, where in ((3, "one host"), ("abc", "three hosts")):
        for name, fault in FAULTS.items():
            waits = []
            for _ in range(3):
                waits += pool.job(layout).attempt(seconds_until_error, fault)[::2]
            print(f"{where}, {name}: error after {max(waits):.2f} s at worst")
        print(f"{where}, idle: {max(pool.job(layout).run(idle_share)):.3%} of a core")
    print(f"tracing, when off: {pool.job(1).run(flag_seconds)[0] * 1e9:.0f} ns for each test")
    pool.close()


if __name__ == "__main__":
    main()
