"""What one process computes, with the dense logits in float64."""

import math

import torch
from torch import nn
from torch.nn import functional

import roundel


def dense_logits(
    features, weight, bias=None, *, softcap=None, cosface=None, arcface=None, scale=64.0, **_
):
    if cosface is None and arcface is None:
        logits = functional.linear(features, weight, bias)
        return softcap * (logits / softcap).tanh() if softcap else logits
    return scale * functional.normalize(features, dim=-1) @ functional.normalize(weight).T


def dense_loss(features, labels, weight, bias=None, **options):
    logits = dense_logits(features, weight, bias, **options)
    cosface, arcface = options.get("cosface"), options.get("arcface")
    if cosface is not None or arcface is not None:
        scale, arc = options.get("scale", 64.0), arcface or 0
        at = labels.clamp(0, len(weight) - 1)[:, None]
        cos = logits.gather(1, at) / scale
        if arc:
            angle = cos.acos()
            cos = torch.where(angle + arc < math.pi, (angle + arc).cos(), cos - arc * math.sin(arc))
        logits = logits.scatter(1, at, scale * (cos - (cosface or 0)))
    known = {k: v for k, v in options.items() if k in ("label_smoothing", "ignore_index")}
    counted = logits[labels != options.get("ignore_index", -100)]
    z_loss = options.get("z_loss", 0) * counted.logsumexp(1).square().mean()
    return functional.cross_entropy(logits, labels, **known) + z_loss


def own_rows(rows):
    """This rank's slice of a batch in which rank r has rows[r]."""
    begin = sum(rows[: roundel.rank()])
    return slice(begin, begin + rows[roundel.rank()])


def own(layer, whole):
    """The part of a dense parameter, or of its gradient, that `layer` holds on this rank."""
    if isinstance(layer, roundel.nn.RowParallelLinear):
        return whole[:, layer.shard] if whole.dim() == 2 else whole
    return whole[layer.shard]


def assert_close(actual, expected, tolerance=1e-9):
    assert actual.shape == expected.shape
    error = (actual.detach().double() - expected.detach().to(actual.device)).norm()
    assert error <= tolerance * expected.norm() + 1e-14, f"{error} of {expected.norm()}"


def check_embedding(words, rows, padding, seed, device="cpu"):
    """Each rank has a loss of its own, and a shard gets the gradient of their mean."""
    torch.manual_seed(seed)
    dense = nn.Embedding(words, 3, padding, dtype=torch.float64).to(device)
    layer, mine = roundel.nn.ShardedEmbedding.from_embedding(dense), own_rows(rows)
    ids = torch.randint(words, (sum(rows), 2)).to(device)
    outer = torch.randn(sum(rows), 2, 3, dtype=torch.float64).to(device)
    found = layer(ids[mine])
    assert torch.equal(found, dense(ids[mine]))
    found.backward(outer[mine])
    dense(ids).backward(outer / roundel.size())
    assert_close(layer.weight.grad, dense.weight.grad[layer.shard])
    whole = layer.to_embedding()
    assert torch.equal(whole.weight, dense.weight) and whole.padding_idx == dense.padding_idx


class Net(nn.Module):
    """A backbone and a head, sharded or dense, with the same weights for a seed."""

    def __init__(self, sharded, classes=13, seed=0, dtype=torch.float64, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.backbone = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6)).to(dtype)
        self.head = nn.Linear(6, classes).to(dtype)
        if sharded:
            self.head = roundel.nn.ShardedClassifier.from_linear(self.head, **options)

    def forward(self, inputs, labels):
        features = self.backbone(inputs.to(self.head.weight))
        if isinstance(self.head, nn.Linear):
            return functional.cross_entropy(self.head(features), labels.to(features.device))
        return self.head(features, labels)


def batch(step, count, classes=13):
    generator = torch.Generator().manual_seed(100 + step)
    inputs = torch.randn(count, 5, generator=generator, dtype=torch.float64)
    return inputs, torch.randint(classes, (count,), generator=generator)


def train(model, optimizer, steps, before_step=lambda model: None):
    """On global batches of 11, which a sharded model divides unevenly."""
    for step in steps:
        inputs, labels = batch(step, 11, model.head.out_features)
        if not isinstance(model.head, nn.Linear):
            inputs, labels = (
                x.tensor_split(roundel.size())[roundel.rank()] for x in (inputs, labels)
            )
        optimizer.zero_grad()
        model(inputs, labels).backward()
        before_step(model)
        optimizer.step()


def assert_same_weights(model, dense, tolerance=1e-9):
    for (name, actual), expected in zip(model.named_parameters(), dense.parameters(), strict=True):
        layer = model.get_submodule(name.rpartition(".")[0])
        assert_close(
            actual, own(layer, expected) if hasattr(layer, "shard") else expected, tolerance
        )
