"""Push and pull on 2 workers: Roundel's stores beside MXNet's `dist_sync`, in the same processes.

make .venv-mxnet/ready && .venv-mxnet/bin/python benchmarks/kvstore.py
"""

import argparse
import os
import sys
from pathlib import Path

WORKERS = 2
ELEMENTS = 4 * 2**20  # 16 MB of float32.
PEER = "MXNet dist_sync"
# Keys, pushpull, SGD. The server keeps an optimizer once it has one, so that case comes last.
CASES = {
    "push, pull": (1, False, False),
    "pushpull": (1, True, False),
    "push, pull of 64 keys": (64, False, False),
    "pushpull of 64 keys": (64, True, False),
    "push, pull with SGD": (1, False, True),
}


def contenders(server, keys, in_one_call, with_optimizer):
    import mxnet as mx
    import torch

    import horovod.mxnet as hvd
    import roundel

    def step(store, values, outs):
        if in_one_call:
            return store.pushpull(keys, values, outs)
        for index, (key, value) in enumerate(zip(keys, values, strict=True)):
            store.push(key, value, priority=-index)
        for index, (key, out) in enumerate(zip(keys, outs, strict=True)):
            store.pull(key, out, priority=-index)

    def in_mxnet(store):
        values, outs = ([mx.nd.full(length, hvd.rank() + 1) for _ in keys] for _ in range(2))
        if with_optimizer:
            store.set_optimizer(mx.optimizer.SGD(learning_rate=0.01, momentum=0.9))
        store.init(keys, [mx.nd.ones(length) for _ in keys])  # MXNet numbers its workers itself.
        return lambda: (step(store, values, outs), mx.nd.waitall()), outs

    def in_torch(store):
        values, outs = ([torch.full([length], hvd.rank() + 1.0) for _ in keys] for _ in range(2))
        store.init(keys, [torch.ones(length) for _ in keys])
        if with_optimizer:
            store.set_optimizer(torch.optim.SGD(store.parameters(), lr=0.01, momentum=0.9))
        return lambda: step(store, values, outs), outs

    length = ELEMENTS // len(keys)
    made = {
        PEER: in_mxnet(server),
        "roundel.kvstore": in_torch(roundel.kvstore.create("dist_sync")),
        "roundel_dist_sync in MXNet": in_mxnet(mx.kv.create("roundel_dist_sync")),
    }
    for name, (call, outs) in made.items():
        call()
        found = outs[-1][-1:].asscalar() if "MXNet" in name else outs[-1][-1].item()
        if abs(found - (0.97 if with_optimizer else 3)) > 1e-6:
            raise RuntimeError(f"{name} computed {found}.")
    return {name: call for name, (call, _) in made.items()}


def work(arguments):
    import mxnet as mx

    import horovod.mxnet as hvd
    from roundel._bench import report, timing

    hvd.init()
    server = mx.kv.create("dist_sync")
    results = {}
    for case, (count, *options) in CASES.items():
        calls = contenders(server, [f"{case} {i}" for i in range(count)], *options)
        results[case] = timing.interleave(calls, turns=arguments.turns, turn_seconds=0.05)
    rows = [
        [case, name, report.duration(time), f"{seconds[PEER] / time:.1f}x"]
        for case, seconds in results.items()
        for name, time in seconds.items()
    ]
    if hvd.rank() == 0:
        title = f"push and pull of 16 MB on {WORKERS} workers"
        report.show(arguments, title, ["case", "store", "time", "speed"], rows, results)


def main():
    from roundel._bench import harness, report

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=harness.positive, default=15, help="of each (default 15)")
    report.add_json_option(parser)
    arguments = parser.parse_args()
    if os.environ.get("DMLC_ROLE") == "worker":
        return work(arguments)
    python = sys.executable
    servers = [
        python,
        str(Path(__file__).parents[1] / "tests/horovod/mxnet/servers.py"),
        str(WORKERS),
    ]
    launch = [
        python,
        "-m",
        "roundel",
        "run",
        "--tag",
        "none",
        "-np",
        str(WORKERS),
        python,
        *sys.argv,
    ]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:A NumPy version")  # SciPy's, on import.
    os.execv(python, servers + launch)


if __name__ == "__main__":
    main()
