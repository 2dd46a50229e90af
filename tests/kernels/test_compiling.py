"""What can be known of the Triton kernels without a GPU."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED_BYTES = 227 * 1024  # The most that one program can have on Hopper.


def test_the_kernels_compile_and_fit_a_hopper():
    python = ROOT / ".venv-triton/bin/python"
    assert python.exists(), "Run `make .venv-triton/ready` first."
    command = [python, "-m", "tests.kernels.compile_kernels"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = list(map(json.loads, run.stdout.splitlines()))
    names = {"_summarize", "_differentiate", "_move", "_scan", "_quantize", "_dequantize"}
    assert names <= {k["name"] for k in kernels}
    unfit = [k for k in kernels if k["shared"] > SHARED_BYTES or k["spilled"] or k["serialized"]]
    assert not unfit
