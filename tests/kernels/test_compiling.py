"""What can be known of the Triton kernels without a GPU."""

import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_BYTES = 227 * 1024  # The most that one program can have on Hopper.


def compiled_kernels(capability):
    """Their names, once it is known that they fit."""
    python = ROOT / ".venv-triton/bin/python"
    assert python.exists(), "Run `make .venv-triton/ready` first."
    command = [python, "-m", "tests.kernels.compile_kernels", str(capability)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = list(map(json.loads, run.stdout.splitlines()))
    unfit = [k for k in kernels if k["shared"] > SHARED_BYTES or k["spilled"] or k["serialized"]]
    assert not unfit
    return {kernel["name"] for kernel in kernels}


def test_the_kernels_compile_and_fit_a_hopper():
    names = {"_summarize", "_differentiate", "_move", "_scan", "_quantize", "_dequantize"}
    assert names | {"_cross_entropy", "_scale"} <= compiled_kernels(90)


@pytest.mark.long
def test_the_loss_with_three_products_needs_no_hopper():
    assert compiled_kernels(80) == {"_cross_entropy", "_scale"}
