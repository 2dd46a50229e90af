"""Inputs that differ by rank, and what one process makes of them."""

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = FLOATS + INTEGERS + COMPLEX + [torch.bool]

# Shared memory, Gloo alone, and hosts that are equal, unequal and interleaved; all with buffers
# so small that a few hundred elements take many rounds.
TINY = {"slot_bytes": 64, "chunk_bytes": 96}
LAYOUTS = {
    "one": (1, {}),
    "two": (2, TINY),
    "five": (5, TINY),
    "gloo": (3, TINY | {"shared_memory": 0}),
    "hosts": ("aabb", TINY),
    "unequal": ("abaca", TINY),
    "flat": ("aab", TINY | {"hierarchical_allreduce": 0}),
}


def sample(rank, shape, dtype, seed=0):
    """Small whole numbers, whose sums and products are exact in every dtype."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    least = -2 if dtype.is_signed else 0
    values = torch.randint(least, 3, shape, generator=generator)
    if dtype.is_complex:
        return (values + 1j * torch.randint(-1, 2, shape, generator=generator)).to(dtype)
    return values.to(dtype)


def meaningful(op, dtype):
    return not (dtype == torch.bool and op == "average") and not (
        dtype.is_complex and op in ("min", "max")
    )


def reduced(inputs, op, prescale=1.0, postscale=1.0):
    dtype = inputs[0].dtype
    whole = not dtype.is_floating_point and not dtype.is_complex
    cut = torch.trunc if whole else lambda x: x
    stack = cut(
        torch.stack([x.to(torch.cdouble if dtype.is_complex else torch.double) for x in inputs])
        * prescale
    )
    how = {"average": "mean", "sum": "sum", "min": "amin", "max": "amax", "product": "prod"}[op]
    return cut(cut(getattr(stack, how)(0)) * postscale).to(dtype)


def assert_same(actual, expected):
    """Exact for integers; for the rest, up to the rounding of a mean."""
    if expected.is_floating_point() or expected.is_complex():
        eps = torch.finfo(expected.dtype).eps
        torch.testing.assert_close(actual, expected, rtol=2 * eps, atol=4 * eps)
    else:
        assert actual.dtype == expected.dtype and actual.shape == expected.shape
        assert actual.tolist() == expected.tolist()
