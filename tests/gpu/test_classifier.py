"""The loss with four products on a GPU, against float64 and against the kernels' twins."""

import importlib

import pytest
import torch
from torch import nn

import roundel
from roundel import checkpoint
from roundel._kernels.softmax import plain as softmax
from roundel._kernels.softmax.choice import kernels_for
from roundel.nn import ShardedClassifier
from tests.gpu.sanitizer import needs_the_sanitizer, sanitize
from tests.support.sharded import (
    Net,
    assert_close,
    assert_same_weights,
    dense_logits,
    dense_loss,
    train,
)

pytestmark = pytest.mark.gpu
ROWS, CLASSES, WIDTH = 301, 40_013, 136


def problem(dtype, bias=False, rows=ROWS, classes=CLASSES, width=WIDTH):
    torch.manual_seed(0)
    linear = nn.Linear(width, classes, bias=bias, device="cuda", dtype=dtype)
    labels = torch.randint(classes, (rows,), device="cuda")
    labels[:3] = torch.tensor([0, classes - 1, -100])[:rows]
    features = 4 * torch.randn(rows, width, device="cuda", dtype=dtype)
    features[::2] += 30 * linear.weight.detach()[labels[::2]]  # Half of the rows have learnt.
    return linear, features.requires_grad_(), labels


def compare(linear, features, labels, tolerance, outer=1.0, **options):
    head = ShardedClassifier.from_linear(linear, **{"recompute": True} | options)
    loss = head(features, labels)
    found = torch.autograd.grad(loss * outer, (features, *head.parameters()))
    again = torch.autograd.grad(head(features, labels) * outer, (features, *head.parameters()))
    assert all(map(torch.equal, found, again))
    dense = [x.detach().double().requires_grad_() for x in (features, *linear.parameters())]
    expected = dense_loss(dense[0], labels, *dense[1:], **options)
    assert_close(loss, expected, tolerance / 10)
    wanted = torch.autograd.grad(expected * outer, dense)
    for actual, whole in zip(found, wanted, strict=True):
        assert_close(actual, whole, tolerance)
    # The targets' rows dominate the norm, and would hide the loss of the small terms.
    rest = torch.ones_like(head.weight[:, 0], dtype=torch.bool).index_fill_(0, labels.abs(), False)
    assert_close(found[1][rest], wanted[1][rest], 4 * tolerance)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.bfloat16, {}, 4e-3),
        (torch.bfloat16, {"arcface": 0.5, "scale": 30}, 1e-2),
        (torch.float16, {"bias": True, "label_smoothing": 0.1, "outer": 4096.0}, 1e-3),
        (torch.float32, {"cosface": 0.35}, 1e-4),
    ],
)
@pytest.mark.parametrize("width", [WIDTH, 520])  # Held in registers, and not.
def test_against_float64(alone, monkeypatch, dtype, options, tolerance, width):
    options = dict(options)
    arguments = problem(dtype, options.pop("bias", False), width=width)
    compare(*arguments, tolerance, **options)
    monkeypatch.setattr(kernels_for(arguments[1]), "block_classes", lambda _: 1024)
    compare(*arguments, tolerance, **options)


@pytest.mark.parametrize(
    ("rows", "classes", "width"), [(1, 101, WIDTH), (9, 517, 13), (65, 131, 8), (4099, 70_001, 512)]
)
def test_odd_sizes(alone, rows, classes, width):
    compare(*problem(torch.bfloat16, False, rows, classes, width), 6e-3)


def test_huge_logits_and_infinite_features(alone):
    linear, features, labels = problem(torch.bfloat16)
    head = ShardedClassifier.from_linear(linear, recompute=True)
    huge = features.detach() * 2.0**40
    assert_close(
        head(huge, labels), dense_loss(huge.double(), labels, linear.weight.double()), 1e-5
    )
    huge[7, 7] = torch.inf
    head(huge, labels).backward()
    assert not head.weight.grad.isfinite().all()


def test_autocast_keeps_float32_gradients(alone):
    linear, features, labels = problem(torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        compare(linear.float(), features, labels, 4e-3)


@pytest.mark.parametrize("name", ["tiled", "resident"])
def test_kernels_equal_their_twins(name):
    check_against_the_twins(name)


@needs_the_sanitizer
def test_the_kernels_are_clean_under_the_sanitizer():
    sanitize(__name__)


def check_against_the_twins(name, classes=CLASSES):
    linear, features, labels = problem(torch.bfloat16, classes=classes)
    (gain, bias), terms = torch.rand(2, classes, device="cuda"), torch.rand(4, ROWS, device="cuda")
    block = softmax.Block(features.detach(), linear.weight.detach(), gain, bias, labels, 100)
    results = []
    for kernels in (importlib.import_module(f"roundel._kernels.softmax.{name}"), softmax):
        peak, mass, _ = kernels.summarize(block, False).unbind(1)
        dlogits = kernels.differentiate(block, terms)
        kernels.project(
            moved := block.weight.flip(0), block.weight, block.weight.float().norm(dim=1)
        )
        results.append([(peak + mass.log()).logsumexp(0), dlogits, moved])
    for actual, expected, tolerance in zip(*results, (1e-6, 2e-3, 2e-3), strict=True):
        assert_close(actual, expected.double(), tolerance)


def test_topk_sampling_and_a_checkpoint(alone, tmp_path):
    linear, features, labels = problem(torch.bfloat16)
    head = ShardedClassifier.from_linear(linear, sample_rate=0.1)
    expected = dense_logits(features.double(), linear.weight.double()).topk(5)
    assert_close(head.topk(features, 5).values, expected.values, 1e-5)
    (loss := head(features[3:], labels[3:])).backward()
    chosen = head.weight.grad.any(1).nonzero()[:, 0]
    among = torch.searchsorted(chosen, labels[3:])
    assert_close(
        loss, dense_loss(features[3:].double(), among, linear.weight[chosen].double()), 1e-4
    )
    checkpoint.save(tmp_path, head)
    checkpoint.load(tmp_path, fresh := ShardedClassifier(WIDTH, CLASSES, device="cuda"))
    assert torch.equal(fresh.weight, linear.weight.float())


def test_two_ranks_train_as_one_process(ranks):
    def work():
        model, dense = Net(True).to(roundel.device()), Net(False)
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        for net, stepper in [(model, optimizer), (dense, torch.optim.SGD(dense.parameters(), 0.1))]:
            train(net, stepper, range(3), lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1))
        assert_same_weights(model, dense)

        torch.manual_seed(0)
        x = torch.randn(4, 6, dtype=torch.float64, device=roundel.device())
        logits = dense.to(x.device).head(x)
        assert torch.equal(model.head.topk(x, 3).indices, logits.topk(3).indices)
        column = roundel.nn.ColumnParallelLinear.from_linear(dense.head, gather_output=True)
        assert_close(column(x), logits)

        linear, features, labels = problem(torch.bfloat16)
        head, mine = ShardedClassifier.from_linear(linear), slice(roundel.rank(), None, 2)
        head(features[mine], labels[mine]).backward()
        weight = linear.weight.detach().double().requires_grad_()
        dense_loss(features.detach().double(), labels, weight).backward()
        assert_close(head.weight.grad, weight.grad[head.shard], 4e-3)

    ranks(2).run(work)


if __name__ == "__main__":
    check_against_the_twins("tiled", 1001)
    check_against_the_twins("resident", 1001)
