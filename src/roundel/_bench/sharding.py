"""The sharded optimizer in `roundel bench train`, beside ZeroRedundancyOptimizer and FSDP2."""

import ctypes
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from roundel._bench import memory, timing
from roundel._collectives.verbs import reducing
from roundel._job import lifecycle
from roundel._training.optimizer import DistributedOptimizer

ALONE, ZERO, FSDP = "one process", "ZeroRedundancyOptimizer", "FSDP2"
OURS = {"unsharded": None, 'shard="state"': "state", 'shard="gradients"': "gradients"}
_MMAP_THRESHOLD = -3  # An option of glibc's mallopt().


class Task(NamedTuple):
    model: nn.Module
    layers: Sequence[nn.Module]  # The units that FSDP2 gathers.
    batch: Tensor
    loss: Callable[[Tensor, Tensor], Tensor]  # Of the model's output and the batch.


def _own_device(device: str) -> torch.device:
    return lifecycle.device() if device == "cuda" else torch.device(device)


def _stepper(who: str, build: Callable[[], Task], device: str, half: bool) -> Callable[[], None]:
    """With `half`, each contender trains in bfloat16 from float32 weights, in its own way."""
    torch.manual_seed(0)
    with _own_device(device):
        model, layers, batch, loss = build()
    batch = batch.roll(lifecycle.rank(), -1)
    options: dict[str, Any] = {"lr": 1e-4, "fused": device == "cuda" or None}
    optimizer: torch.optim.Optimizer
    if who in OURS:
        if half:
            model, batch = (
                model.bfloat16(),
                batch.bfloat16() if batch.is_floating_point() else batch,
            )
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        optimizer = DistributedOptimizer(optimizer, model, master_weights=half, shard=OURS[who])
    elif who == ZERO:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **options
        )
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        if who == FSDP:  # It keeps the weights between forward and backward, which is faster.
            mesh = init_device_mesh(device, (lifecycle.size(),))
            policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if half else None, torch.float32)
            for part in (*layers, model):
                fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
    idle = who == ALONE and lifecycle.rank() > 0

    def step() -> None:
        if idle:
            return
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=half and who in (ALONE, ZERO)):
            value = loss(model(batch), batch)
        value.backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def _contenders(device: str, peers: bool) -> list[str]:
    if peers and not dist.is_initialized():
        (timing.start_nccl if device == "cuda" else timing.start_gloo)()
    return [ALONE, *OURS, *[ZERO, FSDP] * peers]


def time_steps(build: Callable[[], Task], device: str, peers: bool, turns: int) -> dict[str, float]:
    """Seconds for a step of AdamW: in float32 on CPUs, and in bfloat16 on GPUs."""
    half = device == "cuda"
    steps = {who: _stepper(who, build, device, half) for who in _contenders(device, peers)}
    return timing.interleave(steps, turns=turns, turn_seconds=0.15)


def measure_memory(build: Callable[[], Task], device: str, peers: bool) -> dict[str, Any]:
    """The largest rank's bytes in bfloat16 with master weights: its peak, and after a step.

    On CPUs that is resident memory. So it needs processes of its own, whose allocator is told to
    give back at once what is freed.
    """
    if device == "cpu":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**14)
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in build().model.parameters())
    found: dict[str, dict[str, int]] = {"peak": {}, "kept": {}}
    for who in _contenders(device, peers):

        def train(who: str = who) -> object:
            step = _stepper(who, build, device, half=True)
            for _ in range(2):
                step()
            return step

        train()  # What libraries allocate once is not the optimizer's.
        gc.collect()
        own = torch.tensor(memory.peak_and_kept(train, _own_device(device)), device="cpu")
        found["peak"][who], found["kept"][who] = reducing.allreduce(own, op="max").tolist()
    return found | {"parameters": parameters}
