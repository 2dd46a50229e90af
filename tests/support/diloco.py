"""DiLoCo in one process, and the checks that run both on CPUs and on GPUs."""

import torch
from torch import nn

import roundel
from tests.support.training import assert_same_bits

OPTIONS = {"every": 4, "delay": 2, "outer_lr": 0.8, "outer_momentum": 0.5}


def network(seed=0, dtype=torch.float64, device="cpu"):
    """It is large enough for three fragments, and one matrix is in all of them."""
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 311), nn.Tanh(), nn.Linear(311, 331), nn.Tanh(), nn.Linear(331, 3)]
    return nn.Sequential(*layers).to(device, dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)


def loss_of(model, step, rank):
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(1000 * step + rank))
    x = x.to(next(model.parameters()))
    return (model(x) - x[:, :3]).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, roundel.rank()).backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return torch.cat([p.detach().flatten() for _, p in sorted(model.named_parameters())]).cpu()


class Simulation:
    """Every replica's model, with the outer steps taken on flat vectors by PyTorch's own SGD."""

    def __init__(self, replicas, every, delay, outer_lr, outer_momentum, fragments=3):
        self.replicas, self.every, self.delay = replicas, every, delay
        self.models = [network() for _ in replicas]
        self.optimizers = list(map(sgd, self.models))
        start, count = weights(self.models[0]), min(fragments, every)
        shapes = [p.shape for _, p in sorted(self.models[0].named_parameters())]
        rows = torch.cat([torch.full(s[:1], s[1:].numel()) for s in shapes])
        fragment = ((rows.cumsum(0) - rows) * count // len(start)).repeat_interleave(rows)
        self.masks = {(n + 1) * every // count % every: fragment == n for n in range(count)}
        self.anchors = {phase: start[mask] for phase, mask in self.masks.items()}
        self.outer = {
            phase: torch.optim.SGD([anchor], outer_lr, outer_momentum, nesterov=outer_momentum > 0)
            for phase, anchor in self.anchors.items()
        }
        self.sent, self.steps = {}, 0

    def _mean(self, values):
        total = sum(len(ranks) * value for ranks, value in zip(self.replicas, values, strict=True))
        return total / sum(map(len, self.replicas))

    def _set(self, model, vector):
        nn.utils.vector_to_parameters(vector, [p for _, p in sorted(model.named_parameters())])

    def _arrive(self, phase):
        sent, anchor = self.sent.pop(phase), self.anchors[phase]
        anchor.grad = anchor - self._mean(sent)
        self.outer[phase].step()
        for model, then in zip(self.models, sent, strict=True):
            now = weights(model)
            now[self.masks[phase]] += anchor - then
            self._set(model, now)

    def train(self, steps, skips=lambda step, ranks: False):
        for step in steps:
            for ranks, model, inner in zip(
                self.replicas, self.models, self.optimizers, strict=True
            ):
                inner.zero_grad()
                (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
                if not skips(step, ranks):
                    inner.step()
            self.steps += 1
            if (phase := self.steps % self.every) in self.masks:
                self.sent[phase] = [weights(model)[self.masks[phase]] for model in self.models]
            if (phase := (self.steps - self.delay) % self.every) in self.sent:
                self._arrive(phase)
        return self.by_rank()

    def average(self):
        for phase in list(self.sent):
            self._arrive(phase)
        mean = self._mean(map(weights, self.models))
        for model in self.models:
            self._set(model, mean.clone())
        return self.by_rank()

    def by_rank(self):
        pairs = zip(self.replicas, self.models, strict=True)
        found = {rank: weights(model) for ranks, model in pairs for rank in ranks}
        return [found[rank] for rank in sorted(found)]


def assert_close(results, expected, tolerance=1e-11):
    torch.testing.assert_close(list(results), expected, rtol=0, atol=tolerance, check_dtype=False)


def check_against_one_process(job, replicas, device="cpu", **options):
    def work():
        model = network(roundel.rank(), device=device)
        optimizer = roundel.DiLoCo(sgd(model), model, **options)
        assert optimizer.replica.ranks in replicas
        apart = train(model, optimizer, range(11))
        optimizer.average_replicas()
        return apart, weights(model), train(model, optimizer, range(11, 17))

    apart, together, later = zip(*job.run(work), strict=True)
    simulation = Simulation(replicas, **options)
    assert_close(apart, simulation.train(range(11)))
    assert_close(together, simulation.average())
    assert_close(later, simulation.train(range(11, 17)))
    assert_same_bits(together)
    for ranks in replicas:
        assert_same_bits([later[rank] for rank in ranks])


def check_overflow_on_one_replica(job, replicas, fused, unscale, device="cpu"):
    """Rank 0 overflows in a step that sends a fragment, and in one that also receives one."""

    def work():
        model = network(0, torch.float32, device)
        inner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5, fused=fused)
        optimizer, scaler = roundel.DiLoCo(inner, model, **OPTIONS), torch.amp.GradScaler(device)
        for step in range(10):
            optimizer.zero_grad()
            factor = torch.inf if roundel.rank() == 0 and step in (1, 3) else 1
            scaler.scale(factor * loss_of(model, step, roundel.rank())).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        optimizer.average_replicas()
        return weights(model), scaler.get_scale()

    results, scales = zip(*job.run(work), strict=True)
    simulation = Simulation(replicas, **OPTIONS)
    simulation.train(range(10), skips=lambda step, ranks: 0 in ranks and step in (1, 3))
    assert_close(results, simulation.average(), 1e-5)
    assert list(scales) == [2**14 if rank in replicas[0] else 2**16 for rank in range(job.size)]


def check_resuming(job, folder, compression, device="cpu", dtype=torch.float32):
    """The checkpoint is taken with fragments in flight, and changes nothing in the run."""

    def build(seed):
        model = nn.Sequential(nn.BatchNorm1d(5), *network(seed)).to(device, dtype)
        kind, half = getattr(roundel.Compression, compression), dtype.itemsize == 2
        inner = torch.optim.Adam(model.parameters(), 1e-3)
        return model, roundel.DiLoCo(inner, model, compression=kind, master_weights=half, **OPTIONS)

    def work():
        train(*(undisturbed := build(0)), range(13))
        train(*(saving := build(0)), range(6))
        roundel.checkpoint.save(folder, *saving)
        train(*saving, range(6, 13))
        roundel.checkpoint.load(folder, *(resumed := build(1)))
        train(*resumed, range(6, 13))
        models = [model for model, _ in (undisturbed, saving, resumed)]
        assert_same_bits(list(map(weights, models)))
        if resumed[1].replica.rank() == 0:  # A replica's buffers are saved from its first rank.
            assert_same_bits([model.state_dict() for model in models])
        return weights(resumed[0])

    results = job.run(work)
    assert not torch.equal(results[0], results[1])
