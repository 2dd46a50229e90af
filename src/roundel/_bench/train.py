"""`roundel bench train`: what communication adds to a step, beside DDP in the same processes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from roundel._bench import harness, report, timing
from roundel._job import lifecycle
from roundel._training.checks import replicas
from roundel._training.optimizer import DistributedOptimizer
from roundel._training.options import Options


def _wide() -> tuple[nn.Module, Tensor]:
    layers = [part for _ in range(4) for part in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), torch.randn(32, 2048)


def _deep() -> tuple[nn.Module, Tensor]:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(12)]
    return nn.Sequential(*layers), torch.randn(4, 32, 128)


MODELS = {"wide": _wide, "deep": _deep}
_GLOO = "DDP over Gloo"
_SYNCED = ("Roundel", "DDP over Roundel", _GLOO)


def register(benchmarks: Any) -> None:
    about = "time a training step on the CPU: alone, with Roundel, and with DDP on either back end"
    parser = benchmarks.add_parser("train", help=about, description=about)
    harness.add_ranks_option(parser)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=list(MODELS),
        help="wide: 4 x Linear(2048, 2048), batch 32; deep: 12 transformer layers of width 128, "
        "batch 4 x 32 (default: both)",
    )
    parser.add_argument("--turns", type=harness.positive, default=25, help="of each (default 25)")
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    work = functools.partial(measure, arguments.models, arguments.turns)
    results = harness.run_on_ranks(work, arguments.num_proc)

    def row(result: dict[str, Any]) -> list[str]:
        seconds, shares = result["seconds"], result["added_over_ddp"]
        return [
            result["model"],
            report.duration(seconds["alone"]),
            *(
                f"{report.duration(seconds[name])} ({seconds['alone'] / seconds[name]:.0%})"
                + (f", {shares[name]:.2f}" if name in shares else "")
                for name in _SYNCED
            ),
            f"{result['replica_check_share']:.2%}",
        ]

    title = f"a step on {arguments.num_proc} ranks: time (efficiency), time added over Gloo's"
    columns = ["model", "alone", *_SYNCED, "replica check"]
    report.show(arguments, title, columns, list(map(row, results)), results)
    return 0


def measure(models: list[str], turns: int) -> list[dict[str, Any]]:
    """A step "alone" is one with no communication, on all ranks at once."""
    timing.start_gloo("roundel")
    gloo = dist.new_group(backend="gloo")
    results = []
    for name in models:
        seconds = timing.interleave(_contenders(name, gloo), turns=turns, turn_seconds=0.15)
        added = {who: seconds[who] - seconds["alone"] for who in _SYNCED}
        theirs = added.pop(_GLOO)
        check = seconds["replica check"] / Options.check_every
        results.append(
            {
                "model": name,
                "seconds": seconds,
                "added_over_ddp": {who: ours / theirs for who, ours in added.items() if theirs > 0},
                "replica_check_share": check / seconds["Roundel"],
            }
        )
    dist.destroy_process_group()
    return results


def _contenders(name: str, gloo: Any) -> dict[str, Callable[[], object]]:
    def stepper(who: str) -> Callable[[], object]:
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        batch = batch.roll(lifecycle.rank(), -1)
        optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        if who == "replica check":
            return functools.partial(replicas.fingerprint, list(model.named_parameters()), {})
        if who == "Roundel":
            optimizer = DistributedOptimizer(optimizer, model)
        elif who != "alone":
            group = gloo if who == _GLOO else None
            model = nn.parallel.DistributedDataParallel(model, process_group=group)

        def step() -> None:
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()

        return step

    return {who: stepper(who) for who in ("alone", *_SYNCED, "replica check")}
