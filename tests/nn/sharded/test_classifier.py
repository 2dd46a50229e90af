"""The loss, its gradients and top-k against the dense layer."""

import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import roundel
from roundel._kernels.softmax import plain as softmax
from roundel.nn import ShardedClassifier
from tests.support.sharded import assert_close, dense_logits, dense_loss, own_rows

OPTIONS = [
    {},
    {"bias": True},
    {"label_smoothing": 0.1, "bias": True},
    {"ignore_index": 2},
    {"softcap": 0.7, "bias": True},
    {"z_loss": 0.1},
    {"softcap": 2, "z_loss": 0.01, "label_smoothing": 0.1},
    {"cosface": 0.35, "z_loss": 0.01},
    {"cosface": 0.0, "scale": 8},
    {"arcface": 0.5},
    {"arcface": 1.5, "cosface": 0.1, "label_smoothing": 0.2, "scale": 30},
]


OPTIONS += [x | {"recompute": True} for x in OPTIONS if not {"cosface", "arcface"} & x.keys()]


def problem(count, classes, width=7, bias=False, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    linear = nn.Linear(width, classes, bias=bias, dtype=dtype)
    return linear, torch.randn(count, width, dtype=dtype), torch.randint(classes, (count,))


def compare(linear, features, labels, rows, tolerance=1e-9, **options):
    head = ShardedClassifier.from_linear(linear, **options)
    mine = features[own_rows(rows)].clone().requires_grad_()
    loss = head(mine, labels[own_rows(rows)])
    (3 * loss).backward()

    dense = [x.detach().double().requires_grad_() for x in (features, *linear.parameters())]
    expected = dense_loss(dense[0], labels, *dense[1:], **options)
    (3 * expected).backward()
    assert_close(loss, expected, tolerance)
    assert len(set(roundel.allgather_object(loss.item()))) == 1
    # The optimizer will average the backbone's gradients.
    assert_close(roundel.allgather(mine.grad) / roundel.size(), dense[0].grad, tolerance)
    for parameter, whole in zip(head.parameters(), dense[1:], strict=True):
        assert_close(roundel.allgather(parameter.grad), whole.grad, tolerance)


@pytest.mark.parametrize("rows", [[12], [6, 6], [5, 7, 0]])
def test_loss_and_both_gradients_equal_the_dense_ones(ranks, rows):
    def work():
        for options in map(dict, OPTIONS):
            linear, features, labels = problem(12, 13, bias=options.pop("bias", False))
            labels[[1, 8]] = options.get("ignore_index", -100)
            compare(linear, features, labels, rows, **options)

    ranks(len(rows)).run(work)


def test_random_shapes_batches_and_blocks(ranks):
    def work():
        for seed in range(40):
            draw = random.Random(seed)
            rows = [draw.choice([1, 9, 300]), draw.randint(0, 3), draw.randint(0, 9)]
            draw.shuffle(rows)
            options, classes = dict(draw.choice(OPTIONS)), draw.choice([2, 3, 4, 17, 131])
            options.pop("ignore_index", None)
            arguments = problem(
                sum(rows), classes, draw.randint(2, 9), options.pop("bias", 0), seed
            )
            with mock.patch.object(softmax, "block_classes", return_value=draw.choice([1, 5, 64])):
                compare(*arguments, rows, **options)

    ranks(3, slot_bytes=256).run(work)


@pytest.mark.parametrize("rows", [[9], [4, 5]])
def test_smoothing_stays_finite_with_huge_logits(ranks, rows):
    def work():
        for size in (1, 1e4, 1e12):
            linear, features, labels = problem(9, 13, dtype=torch.float32)
            compare(linear, features * size, labels, rows, 1e-5, label_smoothing=0.1)
            compare(
                linear, features * size, labels, rows, 1e-5, label_smoothing=0.1, recompute=True
            )

    ranks(len(rows)).run(work)


def test_a_margin_is_exact_when_the_target_dominates(alone):
    linear, features, labels = problem(9, 13, width=64, dtype=torch.float32)
    features = linear.weight.detach()[labels] + 0.02 * features
    compare(linear, features, labels, [9], 1e-3, cosface=0.8)

    head = ShardedClassifier.from_linear(linear, arcface=0.5)
    for sign in (1, -1):  # The angle has no derivative at either end.
        aligned = (sign * linear.weight.detach()[labels]).requires_grad_()
        gradients = torch.autograd.grad(head(aligned, labels), (aligned, head.weight))
        assert all(gradient.isfinite().all() for gradient in gradients)


def test_bfloat16_is_rounded_once(ranks):
    def work():
        compare(*problem(40, 101, 16, bias=True, dtype=torch.bfloat16), [25, 15], 4e-3)

    ranks(2).run(work)


def test_sequences_autocast_compile_and_a_second_backward(ranks):
    def work():
        linear, features, labels = problem(12, 13, dtype=torch.float32)
        head = ShardedClassifier.from_linear(linear)
        mine = own_rows([6, 6])
        with torch.autocast("cpu"):
            compiled = torch.compile(lambda x, y: head(x + 0, y), backend="eager")
            loss = compiled(features[mine].view(2, 3, 7), labels[mine].view(2, 3).int())
            loss.backward(retain_graph=True)
        loss.backward()
        (expected := dense_loss(features, labels, linear.weight)).backward()
        assert_close(loss, expected, 1e-5)
        assert_close(head.weight.grad, 2 * linear.weight.grad[head.shard], 1e-5)

    ranks(2).run(work)


def test_an_empty_rank_needs_no_backbone_and_ranks_may_weigh_the_loss(ranks):
    def work():
        linear, features, labels = problem(5, 13)
        head, features = ShardedClassifier.from_linear(linear), features.requires_grad_()
        nothing = torch.empty(0, 7), torch.tensor([])
        loss = head(*nothing) if roundel.rank() else head(features, labels)
        (loss * (1 + 2 * roundel.rank())).backward()
        expected = torch.autograd.grad(
            2 * dense_loss(features, labels, linear.weight), linear.weight
        )
        assert_close(head.weight.grad, expected[0][head.shard])

    ranks(2).run(work)


def test_a_batch_with_no_label_gives_nan_and_zero_gradients_as_pytorch_does(ranks):
    def work():
        head, features = ShardedClassifier(7, 13, True), torch.randn(3, 7, requires_grad=True)
        (loss := head(features, torch.full((3,), -100))).backward()
        assert loss.isnan()
        assert not any(x.grad.any() for x in (features, *head.parameters()))

    ranks(2).run(work)


def test_sampled_negatives_keep_the_positives_on_any_number_of_ranks(ranks):
    def work(rows, **options):
        linear, features, labels = problem(12, 1009)
        head = ShardedClassifier.from_linear(linear, sample_rate=0.2, **options)
        mine, samples = own_rows(rows), []
        for _ in range(2):
            head.zero_grad()
            (loss := head(features[mine], labels[mine])).backward()
            gradient = roundel.allgather(head.weight.grad)
            chosen = gradient.any(1).nonzero()[:, 0]
            assert set(labels.tolist()) <= set(chosen.tolist()) and 150 < len(chosen) < 270
            among = torch.searchsorted(chosen, labels)
            expected = dense_loss(features, among, linear.weight[chosen], **options)
            assert_close(loss, expected)
            assert_close(gradient, torch.autograd.grad(expected, linear.weight)[0])
            samples.append(chosen.tolist())
        expected = dense_loss(features, labels, linear.weight, **options)
        assert_close(head.eval()(features[mine], labels[mine]), expected)
        assert samples[0] != samples[1]
        return samples

    alone = ranks(1).run(lambda: work([12], arcface=0.3, scale=8))
    assert ranks(3).run(lambda: work([5, 0, 7], label_smoothing=0.1)) == alone * 3


def test_logits_and_topk(ranks):
    def work():
        for classes, k, options in [
            (13, 1, {}),
            (13, 13, {}),
            (2, 2, {}),
            (13, 3, {"softcap": 0.5}),
            (101, 7, {"arcface": 0.5}),
        ]:
            linear, features, _ = problem(9, classes, bias=not options)
            head, mine = (
                ShardedClassifier.from_linear(linear, **options),
                features[own_rows([4, 0, 5])],
            )
            logits = dense_logits(mine, *linear.parameters(), **options)
            assert_close(head.logits(mine), logits)
            expected = logits.topk(k)
            with mock.patch.object(softmax, "block_classes", return_value=3):
                found = head.topk(mine, k)
            assert torch.equal(found.indices, expected.indices)
            assert_close(found.values, expected.values)
        assert head.logits(features.view(3, 3, 7)).shape == (3, 3, 101)
        assert head.topk(features[:0], 3).indices.shape == (0, 3)
        assert head.topk(features.view(3, 3, 7), 2).values.shape == (3, 3, 2)
        with pytest.raises(ValueError, match="k is 102, and must be from 1 to 101"):
            head.topk(features, 102)

    ranks(3).run(work)


def test_one_ranks_bad_batch_is_an_error_on_every_rank(ranks):
    def work():
        head = ShardedClassifier(7, 13, process_set="host")
        features, labels = torch.randn(2, 7), torch.tensor([0, 12])
        for bad, message in [
            ((features, torch.tensor([0, 13])), "rank 3: the label 13 is out of range"),
            ((features, torch.tensor([-1, -100])), r"rank 3: the label -1 .* from 0 to 12"),
            ((features, labels.float()), "rank 3: labels must be a tensor of integers"),
            ((features, [0, 1]), "rank 3: labels must be a tensor of integers, not list"),
            ((features, labels[:1]), r"rank 3: labels have the shape \(1,\)"),
            ((features[:, :5], labels), r"rank 3: features have the shape \(2, 5\)"),
        ]:
            with pytest.raises(ValueError, match=message):
                head(*bad) if roundel.rank() == 3 else head(features, labels)
        assert head(features, labels).isfinite()

    ranks("aabb").run(work)


def test_ranks_that_built_different_heads_are_named(ranks):
    def work():
        batch = torch.randn(2, 7), torch.tensor([0, 1])
        with pytest.raises(roundel.MismatchError, match=r"(?s)\(7, 13\).*\(7, 14\)"):
            ShardedClassifier(7, 13 + roundel.rank())(*batch)
        with pytest.raises(roundel.MismatchError, match=r"(?s)smoothing 0\.0.*smoothing 0\.1"):
            ShardedClassifier(7, 13, label_smoothing=roundel.rank() / 10)(*batch)

    ranks(2).run(work)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"arcface": 28.6}, "arcface must be in radians"),
        ({"cosface": -0.1}, "cosface must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"sample_rate": 0}, "sample_rate must be"),
        ({"arcface": 0.5, "bias": True}, "bias=False"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"z_loss": -1e-4}, "z_loss must be"),
        ({"softcap": 30, "cosface": 0.1}, "softcap cannot be combined"),
        ({"recompute": False, "sample_rate": 0.1}, "recompute=False cannot"),
        ({"recompute": "yes"}, "True, False or None"),
        ({"num_classes": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused(alone, options, message):
    with pytest.raises(ValueError, match=message):
        ShardedClassifier(**{"in_features": 7, "num_classes": 13} | options)


def test_a_ranks_peak_memory_falls_with_the_number_of_ranks(fresh_ranks):
    def status(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    def work():
        features, labels = torch.randn(96 // roundel.size(), 64), torch.arange(96 // roundel.size())
        ShardedClassifier(64, 100)(features, labels).backward()
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before = status("VmRSS")
        ShardedClassifier(64, 400_000)(features, labels).backward()
        return status("VmHWM") - before

    weight_and_gradient = 2 * 400_000 * 64 * 4  # The logits alone would be 150 MB more.
    for size in (1, 3):
        assert max(fresh_ranks(size).run(work)) < weight_and_gradient / size + 30e6
