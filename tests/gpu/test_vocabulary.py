"""The loss with three products, the sharded embedding and a language model on a GPU."""

import importlib

import pytest
import torch

import roundel
from roundel._kernels.softmax.choice import row_kernels_for
from tests.gpu.sanitizer import needs_the_sanitizer, sanitize
from tests.gpu.test_classifier import compare, problem
from tests.support.language_models import check_training
from tests.support.row_loss import check_against_the_twins, check_errors
from tests.support.sharded import check_embedding

pytestmark = pytest.mark.gpu


def test_the_row_kernels_equal_their_twins():
    kernels = row_kernels_for(torch.empty(0, device="cuda"))
    assert kernels.__name__.endswith("triton")
    check_against_the_twins(kernels, "cuda")


@needs_the_sanitizer
def test_the_row_kernels_are_clean_under_the_sanitizer():
    sanitize(__name__)


@pytest.mark.parametrize("size", [1, 2])
def test_errors_in_16_bits_are_within_three_times_the_dense_losss(ranks, size):
    ranks(size).run(lambda: check_errors(roundel.device(), 4099, 50_257, 768))


@pytest.mark.parametrize("recompute", [False, True])
def test_every_option_under_autocast(alone, recompute):
    linear, features, labels = problem(torch.bfloat16, bias=True, rows=2051)
    options = {"softcap": 30.0, "z_loss": 1e-3, "label_smoothing": 0.1, "recompute": recompute}
    with torch.autocast("cuda", torch.bfloat16):
        compare(linear.float(), features, labels, 3e-2, **options)


def test_the_embedding_on_two_ranks(ranks):
    ranks(2).run(lambda: check_embedding(101, [9, 4], 0, 0, roundel.device()))


def test_a_language_model_on_two_ranks(ranks):
    def work():
        model, dense = check_training("gemma2", roundel.device())
        prompt = torch.tensor([[5, 6 + roundel.rank()]], device=roundel.device())
        options = {"max_new_tokens": 2 + 3 * roundel.rank()}
        assert torch.equal(model.generate(prompt, **options), dense.generate(prompt, **options))

    ranks(2).run(work)


if __name__ == "__main__":
    check_against_the_twins(importlib.import_module("roundel._kernels.softmax.rows_triton"), "cuda")
