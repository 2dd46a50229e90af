"""What the lossy methods cost in final loss, against exact averaging on the same batches.

python -m benchmarks.loss compare mlp --seeds 10 11 12 13
python -m benchmarks.loss compare gpt --device cuda --seeds 10 11 12
python -m benchmarks.loss sweep mlp mlp-large-batch convnet gpt-tiny --seeds 0

Each rank poses as a host of its own, so that every gradient or change of weights is rounded.
"""

import argparse
import contextlib
import itertools
import statistics

import torch

from benchmarks.tasks import METHODS, TASKS, diloco, train
from roundel._tables import print_table
from tests.gpu.layouts import choose_gpu
from tests.support.ranks import Pool


def use_gpus(hosts):
    choose_gpu(hosts)
    torch.set_float32_matmul_precision("high")


def measure(job, task, methods, arguments):
    """The held-out loss of each method for each seed."""
    losses = {name: [] for name in methods}
    for seed in arguments.seeds:
        for name, method in methods.items():
            run = job.run(train, task, method, seed, arguments.device, timeout=3600)[0]
            losses[name].append(run.held_out_loss)
            print(f"seed {seed}, {name}: {run.held_out_loss:.4f}", flush=True)
    return losses


def report(title, losses):
    rows = []
    for name, values in losses.items():
        costs = [value / exact - 1 for value, exact in zip(values, losses["exact"], strict=True)]
        each = " ".join(f"{cost:+.2%}" for cost in costs)
        rows.append(
            [name, f"{statistics.mean(values):.4f}", f"{statistics.mean(costs):+.2%}", each]
        )
    print_table(title, ["", "held-out loss", "against exact", "for each seed"], rows)


def sweep(arguments):
    grid = itertools.product(arguments.rates, arguments.momenta, arguments.delays)
    return {"exact": METHODS["exact"]} | {
        f"rate {rate}, momentum {momentum}, delay {delay}": diloco(
            "int4", outer_lr=rate, outer_momentum=momentum, delay=delay
        )
        for rate, momentum, delay in grid
    }


def main():
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("tasks", nargs="+", choices=TASKS)
    shared.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    shared.add_argument("--steps", type=int, help="instead of each task's own number")
    shared.add_argument("--hosts", type=int, help="instead of each task's own number")
    shared.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    compare = commands.add_parser("compare", parents=[shared], help="int8, int4 and DiLoCo")
    compare.set_defaults(methods=lambda _: METHODS)
    options = commands.add_parser("sweep", parents=[shared], help="DiLoCo's options, at 4 bits")
    options.add_argument("--rates", nargs="+", type=float, default=[0.4, 0.7, 1.0])
    options.add_argument("--momenta", nargs="+", type=float, default=[0.3, 0.6, 0.9])
    options.add_argument("--delays", nargs="+", type=int, default=[5])
    options.set_defaults(methods=sweep)
    arguments = parser.parse_args()
    with contextlib.closing(Pool()) as pool:
        for name in arguments.tasks:
            task = TASKS[name]._replace(steps=arguments.steps or TASKS[name].steps)
            hosts = "abcdefghijklmnop"[: arguments.hosts or task.hosts]
            job = pool.job(hosts)
            if arguments.device == "cuda":
                job.run(use_gpus, hosts)
            losses = measure(job, task, arguments.methods(arguments), arguments)
            report(f"{name}: {len(hosts)} hosts, {task.steps} steps", losses)


if __name__ == "__main__":
    main()
