"""The loss with three products: how much work it does, and how exact it is in 16 bits."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import roundel
from roundel.nn import ShardedClassifier
from tests.support.row_loss import AsOnAGpu, check_errors, dense_in_16_bits, errors, text_like

ROOT = Path(__file__).parents[3]


def products(head, rows=300, features_train=True):
    """The work of one call and its backward pass, in units of the product that gives the logits."""
    features = torch.randn(rows, head.in_features, requires_grad=features_train)
    with FlopCounterMode(display=False) as counter:
        if (loss := head(features, torch.zeros(rows).long())).requires_grad:
            loss.backward()
    return counter.get_total_flops() / (2 * rows * roundel.size() * head.weight.numel())


@pytest.mark.parametrize("size", [1, 3])
def test_no_product_is_computed_that_is_not_needed(ranks, size):
    def work():
        head = ShardedClassifier(8, 101, softcap=30, z_loss=1e-4)
        again = ShardedClassifier(8, 101, recompute=True)
        assert (products(head), products(again)) == (3, 4)
        with torch.no_grad():
            assert products(head) == products(again) == 1
        assert products(head, features_train=False) == products(head.requires_grad_(False)) == 2

    ranks(size).run(work)


def test_ranks_whose_shards_would_choose_apart_take_one_way(ranks):
    def work():
        assert products(ShardedClassifier(2, 2 * 2**16), 3) == 3
        assert products(ShardedClassifier(2, 2 * 2**16 + 1), 3) == 4

    ranks(2).run(work)


@pytest.mark.parametrize("size", [1, 2])
def test_errors_in_16_bits_are_within_three_times_the_dense_losss(ranks, size):
    ranks(size).run(lambda: check_errors("cpu", 515, 1003, 32))


@pytest.mark.long
def test_errors_in_16_bits_are_within_three_times_torch_compiles(alone):
    check_errors("cpu", 1024, 8003, 64, torch.compile(dense_in_16_bits))


def test_float16_gradients_are_right_under_any_scale_of_the_loss(alone):
    linear, features, labels = text_like(130, 5003, 16, torch.float16, "cpu", 0)
    assert max(errors(linear, features, labels, 2.0**16)[0]) < 1e-3

    def gradient(scale, dtype):
        head = AsOnAGpu.from_linear(linear, dtype=dtype)
        head.weight.grad_dtype = torch.float32  # As master weights have it.
        (scale * head(features, labels)).backward()
        return head.weight.grad / scale

    exact = gradient(1, torch.float32)
    for scale in (2.0**-40, 1e-3, 2.0**40):
        assert (
            (gradient(scale, torch.float16) - exact).norm(dim=1) < 2e-3 * exact.norm(dim=1)
        ).all()
    head = AsOnAGpu.from_linear(linear)
    (2.0**40 * head(features, labels)).backward()
    assert head.weight.grad.isinf().any()  # So GradScaler lowers the scale.


def test_a_second_backward_pass_starts_from_unscaled_gradients(alone):
    linear, features, labels = text_like(200, 13, 5, torch.float64, "cpu", 0)
    head = ShardedClassifier.from_linear(linear)
    loss, wanted = head(features.requires_grad_(), labels), (features, head.weight)
    first = torch.autograd.grad(4 * loss, wanted, retain_graph=True)
    second = torch.autograd.grad(loss, wanted)
    assert all(torch.equal(a, 4 * b) for a, b in zip(first, second, strict=True))


@pytest.mark.long
def test_tritons_interpreter_agrees_with_the_twins():
    program = "from roundel._kernels.softmax import rows_triton\n"
    program += "from tests.support.row_loss import check_against_the_twins\n"
    program += "check_against_the_twins(rows_triton, 'cpu')"
    command = [ROOT / ".venv-triton/bin/python", "-c", program]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
