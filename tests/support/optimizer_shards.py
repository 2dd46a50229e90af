"""Checks of the sharded optimizer that run on a rank, on the CPU or on a GPU.

Most train twice in the same ranks, sharded and not, and compare. The unsharded optimizer is itself
held to one process by other tests.
"""

import contextlib
import functools

import torch
from torch import nn, optim

import roundel

MODES = ["state", "gradients"]


class Model(nn.Module):
    """Its tensors are large enough to split and small enough not to, tied, frozen and unused."""

    def __init__(self, dtype=torch.float32, device="cpu", sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.table = nn.Embedding(101, 24, sparse=sparse)
        self.conv = nn.Conv2d(6, 6, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(24, 24).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(24, 132), nn.Tanh(), nn.Linear(132, 24))
        self.spare = nn.Linear(24, 24)
        self.head = nn.Linear(24, 101)
        if not sparse:
            self.head.weight = self.table.weight
        self.to(device, dtype)

    def loss(self, step, rank=None, spare=False):
        rank = roundel.rank() if rank is None else rank
        generator = torch.Generator().manual_seed(1000 * step + rank)
        words = torch.randint(101, (2, 5), generator=generator).to(self.scale.device)
        x = self.conv(self.table(words[0]).view(5, 6, 2, 2)).flatten(1)
        x = self.body(self.frozen(x)) * self.scale
        logits = self.head(self.spare(x) if spare else x)
        return nn.functional.cross_entropy(logits.to(torch.float64), words[1])


def wrap(optimizer, model, **options):
    return roundel.DistributedOptimizer(optimizer, model, **{"bucket_bytes": 6000} | options)


def adamw(model, **options):
    return optim.AdamW(model.parameters(), 0.01, **options)


def train(model, optimizer, steps=3, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        model.loss(step).backward()
        optimizer.step()


def outcome(model, optimizer):
    """The weights and the whole state, on the CPU."""
    gather = getattr(optimizer, "full_state_dict", optimizer.state_dict)
    state = {
        number: {k: v.to_dense().cpu() if torch.is_tensor(v) else v for k, v in entry.items()}
        for number, entry in gather()["state"].items()
    }
    weights = {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    return {"weights": weights, "state": state}


def compare(loop=train, make=adamw, *, model=Model, modes=MODES, tolerance=0, **options):
    """`loop(model, optimizer)` must end and return alike with each of `modes` and unsharded."""
    within = options.pop("shard_within", None)

    def run(shard, net):
        optimizer = wrap(make(net), net, shard=shard, shard_within=shard and within, **options)
        return {"returned": loop(net, optimizer)} | outcome(net, optimizer)

    expected = run(None, plain := model())
    on_gpu = next(plain.parameters()).is_cuda
    for shard in modes:
        # On GPUs, a reduce-scatter may add up the ranks in another order than an allreduce does.
        limit = tolerance or (2e-5 if on_gpu and shard == "gradients" else 0)
        torch.testing.assert_close(
            run(shard, model()), expected, rtol=limit, atol=limit, msg=f"{shard}: {{}}".format
        )
    return expected


def state_elements(optimizer):
    entries = optimizer.state_dict()["state"].values()
    return sum(x.numel() for entry in entries for x in entry.values() if x.dim())


class Normalized(optim.Optimizer):
    """A user's own: it needs whole tensors, counts its steps, and assigns to `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                total = self.state[p].setdefault("norms", p.new_zeros(2)).add_(p.grad.norm())
                p.data = p.data - group["lr"] * p.grad / total[0] / group["count"]


def check_optimizers(device):
    model = functools.partial(Model, device=device)
    kinds = [optim.ASGD, optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax]
    for kind in [*kinds, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, Normalized]:
        compare(make=lambda net, kind=kind: kind(net.parameters()), model=model)
    for choice in "fused", "foreach":
        compare(make=functools.partial(adamw, amsgrad=True, **{choice: True}), model=model)
    compare(make=lambda net: optim.SGD(net.parameters(), 0.1, 0.9, fused=True), model=model)
    compare(make=lambda net: optim.Muon(p for p in net.parameters() if p.dim() == 2), model=model)


def check_master_weights(device):
    for dtype, fused in (torch.bfloat16, False), (torch.float16, True):
        model, make = functools.partial(Model, dtype, device), functools.partial(adamw, fused=fused)
        found = compare(make=make, model=model, master_weights=True)
        assert found["state"][1]["master_weight"].dtype == torch.float32


def check_clipping(device):
    def loop(model, optimizer):
        norms, parameters = [], list(model.parameters())
        for step, clip in enumerate(
            [
                lambda: roundel.nn.clip_grad_norm_(parameters, 0.1),
                lambda: nn.utils.clip_grad_norm_(parameters, 0.1, error_if_nonfinite=True),
                lambda: nn.utils.clip_grad_norm_(parameters, 0.01, "inf", foreach=True),
                lambda: nn.utils.clip_grad_norm_(parameters, 0.1, 1.5, foreach=False),
                lambda: nn.utils.clip_grad_value_(parameters, 0.001),
                lambda: nn.utils.get_total_norm(p.grad for p in model.body.parameters()),
                lambda: model.table.weight.grad.data.float().norm(),
                lambda: (model.scale.grad * 3).detach().norm(1),
            ]
        ):
            model.zero_grad()
            model.loss(step).backward()
            norms.append(clip())
            optimizer.step()
        return norms

    model = functools.partial(Model, torch.float64, device)
    compare(loop, model=model, modes=["state"])
    compare(loop, model=model, modes=["gradients"], tolerance=1e-7)


def check_scaler(device):
    def loop(model, optimizer):
        scaler, scales = torch.amp.GradScaler(device, 2.0**8, growth_interval=2), []
        for step in range(6):
            optimizer.zero_grad()
            loss = model.loss(step)
            if step in (1, 4) and roundel.rank() == 1 % roundel.size():  # One rank has this row.
                loss = loss + model.body[0].weight[step * 30, 0] * torch.inf
            scaler.scale(loss).backward()
            if step > 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [256, 128, 128, 256, 128, 128]

    for fused in False, True:
        make = functools.partial(adamw, fused=fused)
        compare(loop, make, model=functools.partial(Model, device=device))


def accumulate(model, optimizer, steps=3, passes=3, local=False, clear=True):
    for step in range(steps):
        optimizer.zero_grad(set_to_none=clear)
        for number in range(passes):
            with optimizer.no_sync() if local and number == 1 else contextlib.nullcontext():
                model.loss(10 * step + number, spare=(step + number) % 4 == 0).backward()
        optimizer.step()


def check_accumulation(device):
    options = {"model": functools.partial(Model, torch.float64, device), "tolerance": 1e-9}
    compare(accumulate, backward_passes_per_step=3, **options)
    compare(functools.partial(accumulate, local=True, clear=False), **options)
    compare(functools.partial(accumulate, local=True), op="sum", overlap=True, **options)


def check_join(device, **options):
    def loop(model, optimizer, passes=1, clear=True):
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for number in range([3, 7, 4, 1][roundel.rank()]):
            if number % passes == 0:
                optimizer.zero_grad(set_to_none=clear)
            model.loss(number).backward()
            if (number + 1) % passes == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                schedule.step()
        assert roundel.join(state=[schedule]) == 1 % roundel.size()
        train(model, optimizer, 2, first=20)

    options |= {"model": functools.partial(Model, torch.float64, device), "tolerance": 1e-9}
    compare(functools.partial(loop, clear=False), **options)
    compare(functools.partial(loop, passes=2), **options)
    compare(loop, lambda net: Normalized(net.parameters()), **options)


CHECKS = [
    check_optimizers,
    check_master_weights,
    check_clipping,
    check_scaler,
    check_accumulation,
    check_join,
]
