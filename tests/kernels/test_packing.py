"""The PyTorch twins of the packing kernels."""

import itertools

import pytest
import torch

from roundel._kernels.packers import fused_packer
from roundel._kernels.packing import ALIGNMENT, Packer, PaddedList
from tests.support import packing_cases as cases

PAIRS = [*itertools.product(cases.FLOATS, repeat=2), (torch.uint8, torch.uint8)]


@pytest.mark.parametrize(("listed", "flat"), PAIRS, ids=str)
def test_packing_and_unpacking_equal_slicing(listed, flat):
    cases.check_pack(Packer(), "cpu", listed, flat, range(6))
    for op in cases.COMBINE:
        cases.check_unpack(Packer(), "cpu", flat, listed, op, range(4))


def test_the_check_sees_what_is_written():
    cases.check_nonfinite(Packer(), "cpu")
    cases.check_packing_names_the_tensors(Packer(), "cpu", range(20))


@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex64], ids=str)
def test_a_scan_names_the_tensors(dtype):
    cases.check_scan(Packer(), "cpu", dtype)


def test_raw_bundles_mix_dtypes_and_keep_tensors_aligned():
    sent = [torch.tensor([True]), torch.arange(5.0), torch.empty(0), torch.tensor(3 + 1j)]
    received = [torch.zeros_like(tensor) for tensor in sent]
    padded = PaddedList(sent, raw=True)
    assert all(offset % ALIGNMENT == 0 for offset in padded.offsets)
    flat = torch.empty(padded.length, dtype=torch.uint8)
    Packer().pack(padded, 0, flat)
    Packer().unpack(PaddedList(received, raw=True), 0, [flat])
    assert all(map(torch.equal, sent, received))


def test_where_triton_cannot_run_the_reason_is_given():
    assert "Error" in fused_packer(torch.device("meta")).no_triton
