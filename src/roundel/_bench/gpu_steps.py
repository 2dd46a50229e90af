"""The training steps of `roundel bench gpu`: ResNet-50 and GPT-2 small, under bfloat16 autocast."""

import functools
import importlib
import operator
from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn

from roundel._bench import report, timing
from roundel._bench.report import Comparison
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._job import lifecycle
from roundel._training import DistributedOptimizer

Step = Callable[[], None]

# In a row, so that the host can run ahead of the GPU as it does in training; but few, so that a
# host whose speed drifts is much the same for all contenders of a turn.
_STEPS = 2
_WORDS, _WIDTH, _CONTEXT = 50_304, 768, 1024


def resnet() -> nn.Module:
    with torch.device("cuda"):
        model = importlib.import_module("torchvision.models").resnet50()
    moved: nn.Module = model.to(memory_format=torch.channels_last)
    return moved


class Gpt2Small(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(_WORDS, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, 12, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(12)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.linear(self.norm(x), self.words.weight).flatten(0, 1)


def _step(model_name: str, kind: str, batch: int, process_set: ProcessSet) -> Step:
    """`kind` is "plain", "Roundel", or a name for DDP. GPT-2 takes a text for every 8 images."""
    optimizer: torch.optim.Optimizer
    if model_name == "ResNet-50":
        model = resnet()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        inputs = torch.randn(batch, 3, 224, 224, device="cuda")
        inputs = inputs.to(memory_format=torch.channels_last)
        labels = torch.randint(1000, (batch,), device="cuda")
    else:
        with torch.device("cuda"):
            model, inputs = Gpt2Small(), torch.randint(_WORDS, (-(-batch // 8), _CONTEXT))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=True)
        labels = inputs.flatten().roll(-1)
    if kind == "Roundel":
        optimizer = DistributedOptimizer(optimizer, model, process_set=process_set)
    elif kind != "plain":
        model = nn.parallel.DistributedDataParallel(model, device_ids=[0])

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()

    return step


def _replayed(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(kept: Step = step) -> None:  # The model has to outlive the graph.
        graph.replay()

    return replay


def _take_turns(steps: dict[str, Step | None], turns: int) -> dict[str, list[float]]:
    def run(step: Step | None) -> None:
        if step:
            for _ in range(_STEPS):
                step()
            torch.cuda.synchronize()

    contenders = {kind: functools.partial(run, step) for kind, step in steps.items()}
    times = timing.take_turns(contenders, turns=turns)
    return {kind: [seconds / _STEPS for seconds in values] for kind, values in times.items()}


def measure_alone(parts: Collection[str], batch: int, turns: int) -> list[Comparison]:
    """Rank 0 has the GPU to itself, and trains in a process set of its own while rank 1 waits.

    There the optimizer hooks, packs and unpacks as it would with more ranks, and sends nothing.
    """
    alone, results = lifecycle.add_process_set([0]), []
    if trains := alone.included():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for model in ("ResNet-50", "GPT-2 small"):
        build = functools.partial(_step, model, batch=batch, process_set=alone)
        if "step" in parts:
            kinds = "plain", "Roundel", "DDP"
            times = _take_turns({k: build(k) if trains else None for k in kinds}, 15 * turns)
            plain = times.pop("plain")
            # Turn by turn, since a host's speed drifts by more than either adds.
            added = {kind: list(map(operator.sub, own, plain)) for kind, own in times.items()}
            step = report.duration(timing.medians({"": plain})[""])
            what = f"added to a {model} step of {step}, one rank"
            results.append(Comparison.of(what, timing.medians(added)))
        if "graph" in parts:
            graphs = {k: _replayed(build(k)) if trains else None for k in ("Roundel", "plain")}
            seconds = timing.medians(_take_turns(graphs, 3 * turns))
            results.append(Comparison.of(f"{model} step from a CUDA graph, one rank", seconds))
    if trains:
        dist.destroy_process_group()
    return results


def time_shared(batch: int, turns: int) -> dict[str, float]:
    build = functools.partial(_step, "ResNet-50", batch=batch, process_set=global_process_set)
    steps: dict[str, Step | None] = {kind: build(kind) for kind in ("Roundel", "DDP over Gloo")}
    return timing.medians(_take_turns(steps, 3 * turns))
