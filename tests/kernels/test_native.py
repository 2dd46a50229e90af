"""The vector kernels against their PyTorch twin, for each instruction set of this processor."""

import itertools
import random

import pytest
import torch

from roundel._kernels import native
from roundel._kernels.reduce import reduce_in_torch, reduce_into
from roundel._kernels.reduction import Reduction
from roundel._kernels.scan import first_non_finite, first_non_finite_in_torch
from tests.support.collectives import COMPLEX, FLOATS, INTEGERS

OPS = ["sum", "min", "max", "product"]


@pytest.fixture(params=native.core.isas(), autouse=True)
def isa(request):
    native.choose_isa(request.param)
    assert native.core.isa() == request.param
    yield
    native.choose_isa("auto")


def noise(dtype, length, generator):
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.cdouble if dtype.is_complex else torch.double
        return (torch.randn(length, dtype=wide, generator=generator) * 3).to(dtype)
    bits = torch.randint(-(2**63), 2**63 - 1, (length,), generator=generator)
    return (bits & 1 if dtype == torch.bool else bits).to(dtype)


def both(sources, how, dtype=None, weights=()):
    """The kernel's result, written between two guards and off alignment, and the twin's."""
    dtype = dtype or sources[0].dtype
    guarded = torch.ones(len(sources[0]) + 2, dtype=dtype)
    reduce_into(guarded[1:-1], sources, how, weights)
    assert guarded[0].item() == guarded[-1].item() == 1
    twin = torch.empty(len(sources[0]), dtype=dtype)
    reduce_in_torch(twin, sources, how, weights)
    return guarded[1:-1], twin


def test_floating_kernels_give_the_twins_bits():
    choice, generator = random.Random(0), torch.Generator().manual_seed(0)
    for source, target, op in itertools.product(FLOATS, FLOATS, OPS):
        for length in (0, 1, 17, choice.randrange(64, 300)):
            count = choice.randint(1, 5)
            sources = [noise(source, length + 1, generator)[1:] for _ in range(count)]
            how = Reduction(op, *map(choice.choice, ([1, 3, 4], [1, 0.3], [1, -7.1])))
            weights = choice.choice([(), [float(n + 1) for n in range(count)]])
            ours, twin = both(sources, how, target, weights)
            torch.testing.assert_close(ours, twin, rtol=0, atol=0, msg=str((source, target, how)))


def test_integer_kernels_match_the_twin_over_the_whole_range():
    generator = torch.Generator().manual_seed(1)
    scalings = [(1, 1), (0.5, 1), (1, 2.5), (-1.5, 1)]
    for dtype, op, (before, after) in itertools.product(INTEGERS, OPS, scalings):
        sources = [noise(dtype, 301, generator) for _ in range(3)]
        for divisor in (1, 3) if op == "sum" else (1,):
            if (op, divisor, dtype.itemsize) == ("sum", 1, 8) and after != 1:
                sources = [(x.long() >> 2 & 2**60 - 1).to(dtype) for x in sources]  # No wrapping.
            ours, twin = both(sources, Reduction(op, divisor, before, after))
            assert ours.tolist() == twin.tolist(), (dtype, op, divisor, before, after)


def test_bool_and_complex_kernels():
    generator = torch.Generator().manual_seed(2)
    for op in OPS:
        assert torch.equal(
            *both([noise(torch.bool, 333, generator) for _ in range(3)], Reduction(op))
        )
    for dtype, op in itertools.product(COMPLEX, ["sum", "product"]):
        sources = [noise(dtype, 77, generator) for _ in range(3)]
        torch.testing.assert_close(*both(sources, Reduction(op, 1, 0.5, 3.0)))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_and_every_tie_converts_as_in_pytorch(half):
    every = torch.arange(2**16).to(torch.int16).view(half)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    wide, expected = both([every], Reduction(), torch.float32)
    torch.testing.assert_close(wide, expected, **exactly)
    ties = ((wide[:-1].double() + wide[1:].double()) / 2).float()
    beside = [torch.nextafter(ties, torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    ends = torch.tensor([65519.99, 65520, 3.4e38, -3.4e38, 1e-45])
    narrow, expected = both([torch.cat([wide, ties, *beside, ends])], Reduction(), half)
    torch.testing.assert_close(narrow, expected, **exactly)
    assert torch.equal(narrow.signbit()[~narrow.isnan()], expected.signbit()[~narrow.isnan()])


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_nan_on_any_rank_shows(op):
    sources = list(torch.eye(3).masked_fill(torch.eye(3, dtype=torch.bool), torch.nan))
    assert both(sources, Reduction(op))[0].isnan().all()


@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEX])
def test_the_scan_finds_the_first_tensor_that_is_not_finite(dtype):
    choice, limits = random.Random(3), torch.finfo(dtype)
    finite = torch.tensor([limits.max, limits.min, limits.tiny, -0.0, 1.5], dtype=dtype)
    for _ in range(60):
        tensors = [finite.repeat(40)[1 : choice.choice([1, 2, 33, 65, 200])] for _ in range(4)]
        spoilt = [i for i, tensor in enumerate(tensors) if len(tensor) and choice.random() < 0.3]
        for i in spoilt:
            place = choice.choice([0, -1, choice.randrange(len(tensors[i]))])
            tensors[i][place] = choice.choice([torch.inf, -torch.inf, torch.nan])
        expected = min(spoilt, default=None)
        assert first_non_finite(tensors) == first_non_finite_in_torch(tensors) == expected
