"""Checks of a packer against plain slicing, for the twin here and for Triton on a GPU."""

import functools
import itertools
import math
import random

import torch

from roundel._kernels.packing import PaddedList
from roundel._kernels.reduction import Reduction

COMBINE = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
GUARD = 77  # What memory holds that must not be written.


def _scattered(chance, dtype, device):
    """Tensors of awkward lengths, some misaligned, and the whole allocations around them."""
    lengths = [0, 1, 15, 16, 17, 100, 2047, 2048, 4097, 8192, 20011]
    tensors, owners = [], []
    for length in chance.choices(lengths, k=chance.randint(1, 7)):
        skip = chance.choice([0, 0, 1, 3])
        owners.append(torch.full((skip + length + chance.choice([0, 5]),), GUARD, dtype=dtype))
        owners[-1] = owners[-1].to(device)
        tensors.append(owners[-1][skip : skip + length])
    return tensors, owners


def _values(chance, length, dtype):
    generator = torch.Generator().manual_seed(chance.getrandbits(30))
    values = 4 * torch.randn(length, generator=generator, dtype=torch.float64)
    return (values if dtype.is_floating_point else values.abs()).to(dtype)


def _window(chance, padded):
    if chance.random() < 0.4:
        return 0, padded.length
    start = (
        chance.randint(0, padded.length) // chance.choice([1, 16]) // 16 * chance.choice([1, 16])
    )
    return start, chance.randint(start, padded.length)


def _reduced(terms, how, weights, dtype):
    wide = torch.float64 if torch.float64 in (terms[0].dtype, dtype) else torch.float32
    factors = [how.prescale * weight for weight in weights or [1] * len(terms)]
    scaled = [term.to(wide) * factor for term, factor in zip(terms, factors, strict=True)]
    return (functools.reduce(COMBINE[how.op], scaled) / how.divisor * how.postscale).to(dtype)


def _assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_pack(packer, device, listed, flat, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        tensors, _ = _scattered(chance, listed, device)
        padded = PaddedList(tensors)
        how = Reduction(prescale=chance.choice([1.0, 0.3]) if flat.is_floating_point else 1.0)
        expected = torch.full((padded.length,), GUARD, dtype=flat)
        for tensor, offset in zip(tensors, padded.offsets, strict=True):
            tensor.copy_(values := _values(chance, len(tensor), listed))
            expected[offset : offset + len(values)] = _reduced([values], how, (), flat)
        start, stop = _window(chance, padded)
        buffer = torch.full((stop - start + 32,), GUARD, dtype=flat, device=device)
        packer.pack(padded, start, buffer[16:-16], how)
        _assert_equal(buffer, torch.nn.functional.pad(expected[start:stop], (16, 16), value=GUARD))


def check_unpack(packer, device, flat, listed, op, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        tensors, owners = _scattered(chance, listed, device)
        padded, how, weights = PaddedList(tensors), Reduction(), ()
        start, stop = _window(chance, padded)
        terms = [_values(chance, stop - start, flat)]
        if flat.is_floating_point:
            terms += [_values(chance, stop - start, flat) for _ in range(chance.randint(0, 3))]
            chance.choice(terms)[::97] = math.nan
            how = Reduction(op, chance.choice([1, 3]), *chance.choices([1.0, -0.3], k=2))
            weights = chance.choice([(), [float(k + 1) for k in range(len(terms))]])
        whole = torch.full((padded.length,), GUARD, dtype=listed)
        whole[start:stop] = _reduced(terms, how, weights, listed)
        wanted = [owner.cpu().clone() for owner in owners]
        for tensor, offset, owner in zip(tensors, padded.offsets, wanted, strict=True):
            skip = tensor.storage_offset()
            owner[skip : skip + len(tensor)] = whole[offset : offset + len(tensor)]
        packer.unpack(padded, start, [term.to(device) for term in terms], how, weights)
        for owner, expected in zip(owners, wanted, strict=True):
            _assert_equal(owner, expected)


def _words(count, device):
    """Zeros, where the optimizer has them: for a GPU, in pinned memory."""
    return torch.zeros(count, dtype=torch.int32, pin_memory=device != "cpu")


def _read(words, device):
    if device != "cpu":
        torch.cuda.synchronize()
    return words.tolist()


def check_scan(packer, device, dtype):
    def found(tensors):
        packer.scan(PaddedList(tensors), words := _words(len(tensors), device))
        return _read(words, device)

    tensors = [torch.ones(length, dtype=dtype, device=device) for length in (0, 5, 9000, 0, 33)]
    tensors[2][77] = torch.finfo(dtype).max
    assert found(tensors) == [0] * 5
    tensors[2][-1], tensors[4][0] = math.nan, -math.inf
    assert found(tensors) == [0, 0, 1, 0, 1]
    assert found(tensors[:1]) == [0]


def check_packing_names_the_tensors(packer, device, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        tensors, _ = _scattered(chance, torch.float32, device)
        spoilt = [int(len(tensor) > 0 and chance.random() < 0.5) for tensor in tensors]
        for tensor in itertools.compress(tensors, spoilt):
            tensor[chance.randrange(len(tensor))] = chance.choice([math.nan, math.inf])
        padded, words = PaddedList(tensors), _words(len(tensors), device)
        step = chance.choice([1008, 4096, 50000])
        for start in range(0, padded.length, step):
            flat = torch.empty(min(step, padded.length - start), device=device)
            packer.pack(padded, start, flat, nonfinite=words)
        assert _read(words, device) == spoilt


def check_nonfinite(packer, device):
    tensors = [torch.ones(length, device=device) for length in (5, 9000, 33)]
    padded, how = PaddedList(tensors), Reduction(prescale=2.0)
    flat = torch.full((padded.length,), math.nan, dtype=torch.float16, device=device)

    def found(move, *arguments):
        flag = torch.zeros((), dtype=torch.int32, device=device)
        move(padded, 0, *arguments, nonfinite=flag)
        return flag.item()

    assert not found(packer.pack, flat, how)
    assert not found(packer.unpack, [flat])  # The gaps, which hold NaN, do not count.
    for tensor, index in [(tensors[0], 4), (tensors[1], 100), (tensors[1], -1), (tensors[2], 0)]:
        for value in (
            math.nan,
            -math.inf,
            40000.0,
        ):  # The last overflows only when scaled and cast.
            tensor[index] = value
            assert found(packer.pack, flat, how) == 1
            assert found(packer.unpack, [flat]) == 1
            tensor[index] = 1
