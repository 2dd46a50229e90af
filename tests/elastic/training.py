"""An elastic training program that keeps a record, and one process that replays the record."""

import json
import os

import torch
from torch import nn

import roundel

SAMPLES, BATCH = 53, 2


def worker():
    return int(os.environ["ROUNDEL_RANK"])


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.01)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def loss_on(model, indices):
    x = torch.randn(SAMPLES, 4, dtype=torch.double, generator=torch.Generator().manual_seed(7))
    return (model(x[indices])[:, 0] - x[indices].prod(1).tanh()).square().mean()


def train(finished, before_step=lambda state: None, api="roundel"):
    """Go on until rank 0 finds `finished(state)` at the end of an epoch."""
    if api == "roundel":
        library = roundel
        roundel.init()
        model, optimizer, schedule = build(worker())
        optimizer = roundel.DistributedOptimizer(optimizer, model, check_every=5)
    else:
        import horovod.torch as library

        library.init()
        model, optimizer, schedule = build(worker())
        optimizer = library.DistributedOptimizer(optimizer, model.named_parameters())
    sampler = library.elastic.ElasticSampler(range(SAMPLES), seed=3)
    state = library.elastic.TorchState(
        model, optimizer, schedule=schedule, sampler=sampler, epoch=0, steps=0, record="", sizes=[]
    )
    loader = torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=sampler)
    resets = []
    state.register_reset_callbacks([lambda: resets.append(roundel.size())])

    @library.elastic.run
    def loop(state):
        while True:
            sampler.set_epoch(state.epoch)
            for number, batch in enumerate(loader):
                if roundel.size() not in state.sizes[-1:]:
                    state.sizes.append(roundel.size())
                optimizer.zero_grad()
                loss_on(model, batch).backward()
                before_step(state)
                optimizer.step()
                schedule.step()
                state.record += json.dumps([state.epoch, roundel.allgather(batch).tolist()]) + "\n"
                sampler.record_batch(number, BATCH)
                state.steps += 1
                state.commit()
            if roundel.broadcast_object(finished(state)):
                return
            state.epoch += 1
            sampler.set_epoch(state.epoch)
            state.commit()

    loop(state)
    return {
        "weights": nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "record": state.record,
        "sizes": state.sizes,
        "worker": worker(),
        "slot": roundel.local_rank(),
        "resets": resets,
    }


def check(results, seeds=(0,)):
    """The replicas are equal, no sample was lost or repeated, and one process agrees."""
    weights, record = results[0]["weights"], results[0]["record"]
    assert all((r["weights"], r["record"]) == (weights, record) for r in results)
    steps = [json.loads(line) for line in record.splitlines()]
    for epoch in range(steps[-1][0] + 1):
        batches = [batch for number, batch in steps if number == epoch]
        early, last = [index for batch in batches[:-1] for index in batch], batches[-1]
        assert len(set(early)) == len(early) and set(early + last) == set(range(SAMPLES))
        assert len(early) + len(last) - SAMPLES < max(results[0]["sizes"])  # The padding.

    def replay(seed):
        model, optimizer, schedule = build(seed)
        for _, batch in steps:
            optimizer.zero_grad()
            loss_on(model, batch).backward()
            optimizer.step()
            schedule.step()
        return nn.utils.parameters_to_vector(model.parameters())

    assert any(torch.allclose(torch.tensor(weights, dtype=torch.double), replay(s)) for s in seeds)
