"""The share of time spent on steps that count, with a worker killed every 15 s.

    python benchmarks/elastic.py

Roundel's elastic mode runs beside torchrun's restart from a checkpoint. Both save after every
step, and a step is a small model plus a pause of 50 ms that stands for compute.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 3


def build():
    model = torch.nn.Linear(256, 256)
    return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)


def step(model, optimizer):
    optimizer.zero_grad()
    time.sleep(0.05)
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()


def note(folder, number, rank):
    with open(folder / "log", "a") as log:
        log.write(f"{number} {rank} {os.getpid()} {time.time()}\n")


def train_with_roundel(folder):
    import roundel

    roundel.init()
    model, optimizer = build()
    optimizer = roundel.DistributedOptimizer(optimizer, model)

    @roundel.elastic.run
    def loop(state):
        while True:
            step(model, optimizer)
            state.steps += 1
            note(folder, state.steps, roundel.rank())
            state.commit()

    loop(roundel.elastic.TorchState(model, optimizer, steps=0))


def train_with_torchrun(folder):
    # Gloo's keys must not be those of the attempt before, which are still in the agent's store.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    (model, optimizer), steps = build(), 0
    if (folder / "checkpoint").exists():
        weights, state, steps = torch.load(folder / "checkpoint")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        step(wrapped, optimizer)
        steps += 1
        note(folder, steps, rank)
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), steps), folder / "next")
            (folder / "next").rename(folder / "checkpoint")


def read(folder):
    log = folder / "log"
    rows = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    return [(int(number), int(rank), int(pid), float(at)) for number, rank, pid, at in rows]


def measure(name, launcher, kills, every):
    with tempfile.TemporaryDirectory() as path:
        folder, times = Path(path), []
        command = [sys.executable, "-m", *launcher, __file__, "--worker", name, path]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **quiet
        ) as job:
            try:
                while len(read(folder)) < 60 * RANKS:
                    assert job.poll() is None, f"{name} did not start"
                    time.sleep(0.2)
                for turn in range(kills):  # Each rank in turn, rank 0 first.
                    victim = [pid for _, rank, pid, _ in read(folder) if rank == turn % RANKS][-1]
                    times.append(time.time())
                    os.kill(victim, signal.SIGKILL)
                    time.sleep(every)
                rows = read(folder)
            finally:
                job.terminate()
    done, ranks = {}, defaultdict(set)  # A step that is repeated counts once.
    for number, rank, _, at in rows:
        done[number] = at
        ranks[number].add(rank)
    calm = statistics.median(done[n + 1] - done[n] for n in range(10, 50))
    counted = [number for number, at in done.items() if at > times[0]]
    pauses = [min(at for at in done.values() if at > kill + calm) - kill for kill in times]
    share = calm / (kills * every)
    print(
        f"{name}: {len(counted) * share:.1%} of the time in steps that count, "
        f"{sum(len(ranks[n]) for n in counted) * share / RANKS:.1%} of the samples; "
        f"first step after a kill: {statistics.median(pauses):.2f} s, at worst {max(pauses):.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--every", type=float, default=15, help="seconds between kills")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        name, folder = arguments.worker
        return {"Roundel": train_with_roundel, "torchrun": train_with_torchrun}[name](Path(folder))
    ours = [*f"roundel run -np {RANKS} --min-np 1".split(), sys.executable]
    theirs = f"torch.distributed.run --nproc-per-node {RANKS} --max-restarts 99".split()
    theirs += ["--standalone", "--local-addr", "127.0.0.1"]
    for name, launcher in (("Roundel", ours), ("torchrun", theirs)):
        measure(name, launcher, arguments.kills, arguments.every)


if __name__ == "__main__":
    main()
