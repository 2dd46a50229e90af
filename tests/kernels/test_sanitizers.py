"""The core under the address and undefined-behaviour sanitizers, and what it is linked to."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from roundel._kernels import native

HERE = Path(__file__).parent
COMPILER = ["g++", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fPIC"]
FLAGS = "-std=c++17 -O0 -fwrapv -fno-exceptions -fno-rtti -Wall -Wextra -Werror -Wno-psabi"


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.long
def test_the_core_is_clean_under_sanitizers(tmp_path):
    def compile_one(source):
        headers = ["-isystem", sysconfig.get_path("include"), "-DPy_LIMITED_API=0x030B0000"]
        output_of(*COMPILER, *FLAGS.split(), *headers, "-c", source, cwd=tmp_path)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, (HERE.parents[1] / "csrc").glob("*.cc")))
    output_of(*COMPILER, "-shared", *tmp_path.glob("*.o"), "-o", tmp_path / "_core.so")
    runtime = {
        "LD_PRELOAD": output_of("g++", "-print-file-name=libasan.so"),
        "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter keeps much to the end.
        "PYTHONMALLOC": "malloc",
    }
    command = [sys.executable, HERE / "exercise.py", tmp_path / "_core.so"]
    assert output_of(*command, env=os.environ | runtime) == "clean"


def test_the_core_is_on_the_stable_abi_and_linked_to_no_framework():
    assert native.core.__file__.endswith(".abi3.so")
    libraries = output_of("ldd", native.core.__file__)
    assert "libc.so" in libraries and "torch" not in libraries and "c10" not in libraries
