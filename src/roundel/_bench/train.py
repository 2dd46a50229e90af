"""`roundel bench train`: what communication adds to a step, beside DDP in the same processes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from roundel._bench import harness, report, timing
from roundel._collectives import lifecycle
from roundel._training import replicas
from roundel._training.optimizer import DistributedOptimizer
from roundel._training.options import Options


def _wide() -> tuple[nn.Module, Tensor]:
    layers = [part for _ in range(4) for part in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), torch.randn(32, 2048)


def _deep() -> tuple[nn.Module, Tensor]:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(12)]
    return nn.Sequential(*layers), torch.randn(4, 32, 128)


MODELS = {"wide": _wide, "deep": _deep}


def register(benchmarks: Any) -> None:
    about = "time a training step on the CPU: alone, with Roundel, and with DDP over Gloo"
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
        seconds, share = result["seconds"], result["added_over_ddp"]
        return [
            result["model"],
            report.duration(seconds["alone"]),
            *(
                f"{report.duration(seconds[name])} ({seconds['alone'] / seconds[name]:.0%})"
                for name in ("Roundel", "DDP")
            ),
            "-" if share is None else f"{share:.2f}",
            f"{result['replica_check_share']:.2%}",
        ]

    title = f"a step on {arguments.num_proc} ranks; in brackets, the efficiency"
    columns = ["model", "alone", "Roundel", "DDP", "added, over DDP's", "replica check"]
    report.show(arguments, title, columns, list(map(row, results)), results)
    return 0


def measure(models: list[str], turns: int) -> list[dict[str, Any]]:
    """A step "alone" is one with no communication, on all ranks at once."""
    timing.start_gloo()
    results = []
    for name in models:
        seconds = timing.interleave(_contenders(name), turns=turns, turn_seconds=0.15)
        ours, theirs = (seconds[who] - seconds["alone"] for who in ("Roundel", "DDP"))
        check = seconds["replica check"] / Options.check_every
        results.append(
            {
                "model": name,
                "seconds": seconds,
                "added_over_ddp": ours / theirs if theirs > 0 else None,
                "replica_check_share": check / seconds["Roundel"],
            }
        )
    dist.destroy_process_group()
    return results


def _contenders(name: str) -> dict[str, Callable[[], object]]:
    def stepper(who: str) -> Callable[[], object]:
        torch.manual_seed(0)
        model, batch = MODELS[name]()
        batch = batch.roll(lifecycle.rank(), -1)
        optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        if who == "replica check":
            return functools.partial(replicas.fingerprint, list(model.named_parameters()), {})
        if who == "Roundel":
            optimizer = DistributedOptimizer(optimizer, model)
        elif who == "DDP":
            model = nn.parallel.DistributedDataParallel(model)

        def step() -> None:
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()

        return step

    return {who: stepper(who) for who in ("alone", "Roundel", "DDP", "replica check")}
