"""The Triton kernel against plain slicing, bit for bit, and under compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from roundel._kernels.packing import Bundle, fused_packer
from tests.devices_fake import packing_cases as cases

pytestmark = pytest.mark.gpu
HALF, BRAIN, SINGLE, DOUBLE = cases.FLOATS
PAIRS = [(SINGLE, SINGLE), (SINGLE, HALF), (SINGLE, BRAIN), (HALF, HALF), (BRAIN, BRAIN)]
PAIRS += [(BRAIN, SINGLE), (DOUBLE, DOUBLE), (DOUBLE, HALF), (torch.uint8, torch.uint8)]


def triton_packer():
    packer = fused_packer(torch.device("cuda", torch.cuda.current_device()))
    assert not isinstance(packer, str), packer
    return packer


@pytest.mark.parametrize(("listed", "flat"), PAIRS, ids=str)
def test_packing_and_unpacking_equal_slicing(listed, flat):
    cases.check_pack(triton_packer(), "cuda", listed, flat, range(12))
    for op in cases.COMBINE if listed == flat else ["sum"]:
        cases.check_unpack(triton_packer(), "cuda", flat, listed, op, range(12))


def test_the_check_sees_what_is_written():
    cases.check_nonfinite(triton_packer(), "cuda")


@pytest.mark.parametrize("dtype", [*cases.FLOATS, torch.complex64], ids=str)
def test_a_scan_names_the_tensors(dtype):
    cases.check_scan(triton_packer(), "cuda", dtype)


def test_offsets_past_32_bits():
    large = torch.zeros(2**31 + 4099, dtype=torch.uint8, device="cuda")
    large[-1] = 7
    bundle = Bundle([large, torch.full((5,), 9, dtype=torch.uint8, device="cuda")])
    flat = torch.zeros(bundle.length, dtype=torch.uint8, device="cuda")
    triton_packer().pack(bundle, 0, flat)
    assert flat[len(large) - 1] == 7 and flat[-5:].tolist() == [9] * 5


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_the_kernel_is_clean_under_the_sanitizer():
    command = ["compute-sanitizer", "--error-exitcode=1", sys.executable, "-m", __name__]
    # With the cache on, a write just past a tensor would land in memory that is allocated.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout + run.stderr


if __name__ == "__main__":
    for listed, flat in [(SINGLE, HALF), (DOUBLE, DOUBLE), (torch.uint8, torch.uint8)]:
        cases.check_pack(triton_packer(), "cuda", listed, flat, range(8))
        cases.check_unpack(triton_packer(), "cuda", flat, listed, "sum", range(8))
    cases.check_scan(triton_packer(), "cuda", SINGLE)
    cases.check_nonfinite(triton_packer(), "cuda")
