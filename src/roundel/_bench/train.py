"""`roundel bench train`: what communication adds to a step, and what sharding saves."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from roundel._bench import harness, report, sharding, timing
from roundel._bench.gpu_steps import Gpt2Small
from roundel._bench.sharding import Task
from roundel._job import lifecycle
from roundel._tables import print_table
from roundel._training.checks import replicas
from roundel._training.optimizer import DistributedOptimizer
from roundel._training.options import Options

Table = tuple[str, list[str], list[list[str]]]  # Its title, its columns and its rows.


def _distance(output: Tensor, batch: Tensor) -> Tensor:
    return (output - batch).square().mean()


def _next_word(logits: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), tokens.flatten().roll(-1))


def _wide() -> Task:
    layers = [nn.Linear(2048, 2048) for _ in range(4)]
    parts = [part for layer in layers for part in (layer, nn.ReLU())]
    return Task(nn.Sequential(*parts[:-1]), layers, torch.randn(32, 2048), _distance)


def _deep() -> Task:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(12)]
    return Task(nn.Sequential(*layers), layers, torch.randn(4, 32, 128), _distance)


def _gpt2() -> Task:
    model = Gpt2Small()
    tokens = torch.randint(model.words.num_embeddings, (1, model.positions.num_embeddings))
    return Task(model, list(model.blocks), tokens, _next_word)


MODELS = {"wide": _wide, "deep": _deep, "gpt2": _gpt2}
_PARTS = ("ddp", "sharding", "memory")
_GLOO = "DDP over Gloo"
_SYNCED = ("Roundel", "DDP over Roundel", _GLOO)


def register(benchmarks: Any) -> None:
    about = "time a training step beside DDP, and a sharded optimizer's beside ZeRO's and FSDP2's"
    parser = benchmarks.add_parser("train", help=about, description=about)
    harness.add_ranks_option(parser)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=["wide", "deep"],
        help="wide: 4 x Linear(2048, 2048), batch 32; deep: 12 transformer layers of width 128, "
        "batch 4 x 32; gpt2: GPT-2 small, 1,024 tokens (default: wide and deep)",
    )
    parser.add_argument("--turns", type=harness.positive, default=25, help="of each (default 25)")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_PARTS,
        default=_PARTS,
        help="ddp: SGD on CPUs; sharding: the time of a step of AdamW; memory: its bytes",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="for sharding and memory"
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out ZeRO and FSDP2")
    report.add_json_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    ranks, device, peers = arguments.num_proc, arguments.device, not arguments.no_peers
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda needs a CUDA GPU. `roundel doctor` says what is here.")
    results: list[dict[str, Any]] = [{"model": name} for name in arguments.models]
    tables: list[Table] = []
    if "ddp" in arguments.only and device == "cpu":
        work = functools.partial(measure, arguments.models, arguments.turns)
        results = harness.run_on_ranks(work, ranks)
        tables.append(_ddp_table(results, ranks))
    parts: dict[str, tuple[Callable[..., Any], Callable[..., Table]]] = {
        "sharding": (functools.partial(sharding.time_steps, turns=arguments.turns), _steps_table),
        "memory": (sharding.measure_memory, _memory_table),
    }
    for part, (function, table_of) in parts.items():
        if part in arguments.only:
            work = functools.partial(_for_each, function, arguments.models, device, peers)
            for result, found in zip(results, harness.run_on_ranks(work, ranks), strict=True):
                result[part] = found
            tables.append(table_of(results, ranks))
    if not tables:
        raise SystemExit("The ddp part runs on CPUs only. `roundel bench gpu` has it for GPUs.")
    for table in tables[:-1] if arguments.json != "-" else ():
        print_table(*table)
        print()
    report.show(arguments, *tables[-1], results)
    return 0


def _for_each(function: Callable[..., Any], models: list[str], *options: Any) -> list[Any]:
    results = [function(MODELS[name], *options) for name in models]
    if dist.is_initialized():
        dist.destroy_process_group()
    return results


def _ddp_table(results: list[dict[str, Any]], ranks: int) -> Table:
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

    title = f"a step on {ranks} ranks: time (efficiency), time added over Gloo's"
    return title, ["model", "alone", *_SYNCED, "replica check"], list(map(row, results))


def _steps_table(results: list[dict[str, Any]], ranks: int) -> Table:
    def cell(found: dict[str, float], who: str) -> str:
        return f"{report.duration(found[who])} ({found[sharding.ALONE] / found[who]:.2f})"

    title = f"a step of AdamW on {ranks} ranks: time (speed over one process's)"
    rows = [[who, *(cell(x["sharding"], who) for x in results)] for who in results[0]["sharding"]]
    return title, ["", *(result["model"] for result in results)], rows


def _memory_table(results: list[dict[str, Any]], ranks: int) -> Table:
    def cell(found: dict[str, Any], key: str, who: str) -> str:
        return f"{found[key][who] / 2**20:,.0f} MiB ({found[key][who] / found['parameters']:.2f})"

    title = f"AdamW in bfloat16 on {ranks} ranks: a rank's memory (bytes for each parameter)"
    keys = {"peak": "peak", "kept": "after a step"}
    rows = [
        [who, *(cell(result["memory"], key, who) for result in results for key in keys)]
        for who in results[0]["memory"]["peak"]
    ]
    return title, ["", *(f"{x['model']}: {when}" for x in results for when in keys.values())], rows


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
        model, _, batch, loss = MODELS[name]()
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
            loss(model(batch), batch).backward()
            optimizer.step()

        return step

    return {who: stepper(who) for who in ("alone", *_SYNCED, "replica check")}
