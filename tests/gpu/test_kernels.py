"""The Triton kernel against plain slicing, bit for bit, and under compute-sanitizer."""

import pytest
import torch

from roundel._kernels.flags import Flags
from roundel._kernels.packers import fused_packer
from roundel._kernels.packing import Packer, PaddedList
from tests.gpu.layouts import delay
from tests.gpu.sanitizer import needs_the_sanitizer, sanitize
from tests.support import packing_cases as cases

pytestmark = pytest.mark.gpu
HALF, BRAIN, SINGLE, DOUBLE = cases.FLOATS
PAIRS = [(SINGLE, SINGLE), (SINGLE, HALF), (SINGLE, BRAIN), (HALF, HALF), (BRAIN, BRAIN)]
PAIRS += [(BRAIN, SINGLE), (DOUBLE, DOUBLE), (DOUBLE, HALF), (torch.uint8, torch.uint8)]


def triton_packer():
    packer = fused_packer(torch.device("cuda", torch.cuda.current_device()))
    assert not packer.no_triton
    return packer


@pytest.mark.parametrize(("listed", "flat"), PAIRS, ids=str)
def test_packing_and_unpacking_equal_slicing(listed, flat):
    cases.check_pack(triton_packer(), "cuda", listed, flat, range(12))
    for op in cases.COMBINE if listed == flat else ["sum"]:
        cases.check_unpack(triton_packer(), "cuda", flat, listed, op, range(12))


@pytest.mark.parametrize("packer", [triton_packer, Packer])
def test_the_check_sees_what_is_written(packer):
    cases.check_nonfinite(packer(), "cuda")
    cases.check_packing_names_the_tensors(packer(), "cuda", range(20))


def test_flags_are_not_used_again_while_a_kernel_may_write_them():
    spoilt = [torch.ones(3, device="cuda"), torch.full((3,), torch.nan, device="cuda")]
    (flags := Flags(2)).scan(spoilt)
    assert flags.arrived(wait=True) and flags.first() == 1
    delay()
    (flags := Flags(2)).scan(spoilt)
    assert not flags.arrived()
    del flags
    meanwhile = [Flags(2) for _ in range(3)]
    torch.cuda.synchronize()
    assert [flags.first() for flags in (*meanwhile, Flags(2))] == [None] * 4


@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex64], ids=str)
def test_a_scan_names_the_tensors(dtype):
    cases.check_scan(triton_packer(), "cuda", dtype)


def test_bundles_that_keep_moving_are_each_read_where_they_are():
    packer = triton_packer()
    lists = [
        PaddedList([torch.full((n,), k, device="cuda").float() for n in (16, 5)]) for k in range(99)
    ]
    flats = torch.zeros(2 * len(lists), 32, device="cuda")
    packer.pack(lists[0], 0, flats[0, :21])
    delay()  # So that every address is overwritten on the host before any kernel has run.
    for padded, flat in zip(lists * 2, flats, strict=True):
        packer.pack(padded, 0, flat[:21])
    assert flats[:, :21].tolist() == [[k] * 21 for k in range(99)] * 2


def test_offsets_past_32_bits():
    large = torch.zeros(2**31 + 4099, dtype=torch.uint8, device="cuda")
    large[-1] = 7
    padded = PaddedList([large, torch.full((5,), 9, dtype=torch.uint8, device="cuda")])
    flat = torch.zeros(padded.length, dtype=torch.uint8, device="cuda")
    triton_packer().pack(padded, 0, flat)
    assert flat[len(large) - 1] == 7 and flat[-5:].tolist() == [9] * 5


@needs_the_sanitizer
def test_the_kernel_is_clean_under_the_sanitizer():
    sanitize(__name__)


if __name__ == "__main__":
    for listed, flat in [(SINGLE, HALF), (DOUBLE, DOUBLE), (torch.uint8, torch.uint8)]:
        cases.check_pack(triton_packer(), "cuda", listed, flat, range(8))
        cases.check_unpack(triton_packer(), "cuda", flat, listed, "sum", range(8))
    cases.check_scan(triton_packer(), "cuda", SINGLE)
    cases.check_nonfinite(triton_packer(), "cuda")
    cases.check_packing_names_the_tensors(triton_packer(), "cuda", range(4))
