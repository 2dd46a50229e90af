"""`python -m benchmarks.hosts train`: training over a slow link, beside DDP's compressing hooks."""

import math
from pathlib import Path

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.tasks import METHODS, TASKS, train
from roundel._bench import timing
from roundel._tables import print_table
from tests.support.hosts import Cluster

WINDOW = 40  # Steps over which the loss is smoothed.


def ddp(hook, make_state=lambda: None):
    def wrap(model, _):
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=25)
        wrapped.register_comm_hook(make_state(), hook)
        return wrapped

    return wrap


def power_sgd(rank):
    """It compresses from the earliest step that PyTorch allows, and not from the thousandth."""
    return ddp(
        powerSGD_hook.powerSGD_hook,
        lambda: powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2),
    )


CONTENDERS = {
    "DDP, float16": ddp(default_hooks.fp16_compress_hook),
    "DDP, PowerSGD of rank 4": power_sgd(4),
    "DDP, PowerSGD of rank 16": power_sgd(16),
    **{f"Roundel, {name}": METHODS[name] for name in ("int8", "int4", "DiLoCo, int4")},
}


def curve(run):
    """Seconds, and the mean loss of the steps that end then."""
    return run.seconds[WINDOW - 1 :], torch.tensor(run.losses).unfold(0, WINDOW, 1).mean(1).tolist()


def seconds_to(target, run):
    return next((at for at, loss in zip(*curve(run), strict=True) if loss <= target), math.inf)


def plot(runs, target, title, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    colours = ["#8c8c8c", "#e69f00", "#d55e00", "#56b4e9", "#0072b2", "#009e73"]
    for (name, run), colour in zip(runs.items(), colours, strict=False):
        axes.plot(*curve(run), "--" if name.startswith("DDP") else "-", color=colour, label=name)
    axes.axhline(target, color="black", linewidth=0.6, linestyle=":", label="target")
    axes.set(title=title, xlabel="seconds", ylabel=f"training loss, mean of {WINDOW} steps")
    axes.set(xlim=(0, None), ylim=(None, 1.5 * target))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def run_all(arguments):
    task, hosts, ranks = TASKS[arguments.task], arguments.hosts, arguments.ranks
    task = task._replace(steps=arguments.steps or task.steps)
    with Cluster(hosts, rate=arguments.rate) as cluster:
        job, meter = cluster.job([ranks] * hosts), cluster.hosts[0].bytes_sent
        job.run(timing.start_gloo)
        runs = {
            name: job.run(train, task, method, arguments.seed, "cpu", meter, timeout=3600)[0]
            for name, method in CONTENDERS.items()
        }
    peers = [run for name, run in runs.items() if name.startswith("DDP")]
    target = (1 + arguments.slack) * min(curve(run)[1][-1] for run in peers)
    seconds = {name: seconds_to(target, run) for name, run in runs.items()}
    best = min(seconds_to(target, run) for run in peers)
    least = 2 * (hosts - 1) / hosts  # Of the float32 weights, for an allreduce.
    rows = [
        [
            name,
            f"{seconds[name]:.1f}".replace("inf", "not reached"),
            f"{seconds[name] / best:.2f}".replace("inf", ""),
            f"{1e3 * run.seconds[-1] / task.steps:.1f}",
            f"{least / run.traffic:.1f}",
            f"{run.held_out_loss:.4f}",
        ]
        for name, run in runs.items()
    ]
    title = f"{arguments.task} on {hosts} hosts x {ranks} ranks at {arguments.rate}"
    columns = ["over DDP's best", "ms a step", "times fewer bytes", "final held-out loss"]
    print_table(title, ["", f"seconds to a loss of {target:.3f}", *columns], rows)
    if arguments.plot:
        plot(runs, target, title, arguments.plot)


def register(commands):
    parser = commands.add_parser("train", help="time to a target loss, beside DDP's hooks")
    parser.add_argument("--task", choices=TASKS, default="gpt-small")
    parser.add_argument("--steps", type=int, help=f"at least {WINDOW}; instead of the task's own")
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=1, help="on each host")
    parser.add_argument("--rate", default="100mbit", help="of each link, in the notation of tc")
    parser.add_argument("--seed", type=int, default=10)
    parser.add_argument(
        "--slack", type=float, default=0.05, help="how far the target is above DDP's best last loss"
    )
    parser.add_argument("--plot", type=Path, help="a PNG file to draw loss against time in")
    parser.set_defaults(run=run_all)
