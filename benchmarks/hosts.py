"""Roundel beside Gloo on hosts made of network namespaces, joined by slow links. Needs root.

python -m benchmarks.hosts allreduce
python -m benchmarks.hosts scaling --hosts 2 --ranks 4 --step 1.3 --record docs/scaling.json
python -m benchmarks.hosts train --rate 100mbit --plot docs/time_to_loss.png
"""

import argparse
import functools
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import roundel
from benchmarks import time_to_loss
from roundel._bench import timing
from roundel._plan import STRATEGIES, predict
from roundel._plan import Cluster as Layout
from roundel._tables import print_table
from tests.support.hosts import Cluster

PAYLOAD = 16 * 2**20
COMPRESSIONS = {
    "float32": roundel.Compression.none,
    "float16": roundel.Compression.fp16,
    "int8": roundel.Compression.int8,
    "int4": roundel.Compression.int4,
}


def time_allreduce(host):
    """Roundel's is the step of an optimizer that only reduces, since that keeps the residuals."""
    timing.start_gloo()

    def contender(compression):
        weight = torch.nn.Parameter(torch.zeros(PAYLOAD // 4))
        weight.grad = torch.rand_like(weight)
        return roundel.DistributedOptimizer(
            NoUpdate([weight]), compression=compression, check_every=0
        ).step

    contenders = {"flat Gloo": functools.partial(dist.all_reduce, torch.rand(PAYLOAD // 4))}
    contenders |= {f"Roundel, {name}": contender(kind) for name, kind in COMPRESSIONS.items()}
    seconds, payloads = timing.interleave(contenders, turns=9, turn_seconds=0.3), {}
    for name, call in contenders.items():
        roundel.barrier()
        before = host.bytes_sent()
        roundel.barrier()
        for _ in range(4):
            call()
        roundel.barrier()
        payloads[name] = (host.bytes_sent() - before) / 4 / PAYLOAD
    return seconds, payloads


def allreduce(arguments):
    hosts, ranks = arguments.hosts, arguments.ranks
    with Cluster(hosts, rate="1gbit") as cluster:
        job = cluster.job([ranks] * hosts)  # It holds the store, which must outlive the workers.
        seconds, payloads = job.run(time_allreduce, cluster.hosts[0])[0]
    rows = []
    for name, own in seconds.items():
        speed, saving = seconds["flat Gloo"] / own, payloads["Roundel, float32"] / payloads[name]
        rows.append(
            [name, f"{own * 1e3:.1f}", f"{speed:.2f}", f"{payloads[name]:.3f}", f"{saving:.2f}"]
        )
    print_table(
        f"16 MB on {hosts} hosts x {ranks} ranks",
        ["", "ms", "speed over Gloo's", "payloads that leave a host", "float32's bytes over these"],
        rows,
    )


def resnet50_sizes():
    """The number of elements in each of its 161 parameters, in the order of the forward pass."""

    def convolution(inputs, outputs, kernel=1):
        return [inputs * outputs * kernel**2, outputs, outputs]  # With its batch norm.

    sizes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            sizes += convolution(channels, width) + convolution(width, width, 3)
            sizes += convolution(width, 4 * width) + convolution(channels, 4 * width) * (not block)
            channels = 4 * width
    return [*sizes, channels * 1000, 1000]


class Wait(torch.autograd.Function):
    """A layer whose backward pass is a pause, and whose gradient is ready made."""

    @staticmethod
    def forward(ctx, x, parameter, gradient, seconds):
        ctx.gradient, ctx.seconds = gradient, seconds
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        time.sleep(ctx.seconds)
        return incoming, ctx.gradient.pop(), None, None


class Waiting(torch.nn.Module):
    """A third of the step is the forward pass; each parameter has an equal part of the rest."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.weights = torch.nn.ParameterList(torch.zeros(size) for size in resnet50_sizes())
        for weight in self.weights:
            weight.grad = torch.rand_like(weight)

    def forward(self, x):
        time.sleep(self.step / 3)
        for weight in self.weights:
            # The last step's gradient serves again, and like a real one has no other owner.
            gradient, weight.grad = [weight.grad.detach()], None
            x = Wait.apply(x, weight, gradient, self.step * 2 / 3 / len(self.weights))
        return x


class NoUpdate(torch.optim.Optimizer):
    """The update is compute too, so its time is part of the pauses."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        pass


def time_steps(step, turns, strategies):
    timing.start_gloo()

    def contender(strategy):
        model = Waiting(step)
        optimizer = NoUpdate(model.parameters())
        if strategy and strategy.roundel:
            kind = COMPRESSIONS[strategy.name.split()[-1]]
            optimizer = roundel.DistributedOptimizer(optimizer, model, compression=kind)
        elif strategy:
            model = torch.nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=True, init_sync=False
            )
            if strategy.wire_bytes == 2:
                model.register_comm_hook(None, fp16_compress_hook)

        def one_step():
            model(torch.zeros(())).backward()
            optimizer.step()

        return one_step

    contenders = {"alone": contender(None)} | {s.name: contender(s) for s in strategies}
    return timing.interleave(contenders, turns=turns, turn_seconds=0)


def scaling(arguments):
    hosts, ranks = arguments.hosts, arguments.ranks
    strategies = [s for s in STRATEGIES if any(part in s.name for part in arguments.only)]
    with Cluster(hosts, rate="1gbit") as cluster:
        job = cluster.job([ranks] * hosts)
        seconds = job.run(time_steps, arguments.step, arguments.turns, strategies, timeout=900)[0]
    layout = Layout(sum(resnet50_sizes()), seconds["alone"], hosts, ranks, link_gbits=1)
    measured = {s.name: round(seconds["alone"] / seconds[s.name], 3) for s in strategies}
    rows = []
    for strategy in strategies:
        real, planned = measured[strategy.name], predict(layout, strategy).efficiency
        step = f"{seconds[strategy.name]:.3f}"
        rows.append(
            [strategy.name, step, f"{real:.1%}", f"{planned:.1%}", f"{planned / real - 1:+.1%}"]
        )
    title = f"{hosts} hosts x {ranks} ranks; a step alone takes {seconds['alone']:.3f} s"
    print_table(title, ["", "step s", "efficiency", "roundel plan", "its error"], rows)
    if path := arguments.record:
        record = json.loads(path.read_text()) if path.exists() else {}
        record[f"{hosts}x{ranks}"] = {"step": round(seconds["alone"], 3), "efficiency": measured}
        path.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    once = commands.add_parser("allreduce", help="the time and the bytes of 16 MB of gradients")
    once.add_argument("--hosts", type=int, default=2)
    once.add_argument("--ranks", type=int, default=2, help="on each host")
    once.set_defaults(run=allreduce)
    steps = commands.add_parser("scaling", help="ResNet-50's gradients, with pauses for compute")
    steps.add_argument("--hosts", type=int, default=2)
    steps.add_argument("--ranks", type=int, default=4, help="on each host")
    steps.add_argument("--step", type=float, default=1.3, help="seconds of pauses in a step")
    steps.add_argument("--turns", type=int, default=5)
    steps.add_argument("--only", nargs="+", default=[""], help="parts of the strategies' names")
    steps.add_argument("--record", type=Path, help="a JSON file to add the efficiencies to")
    steps.set_defaults(run=scaling)
    time_to_loss.register(commands)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
