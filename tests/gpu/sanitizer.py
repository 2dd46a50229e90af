"""Runs a module under compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

needs_the_sanitizer = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit"
)


def sanitize(module):
    command = ["compute-sanitizer", "--error-exitcode=1", sys.executable, "-m", module]
    # With the cache on, a write just past a tensor would land in memory that is allocated.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout + run.stderr
