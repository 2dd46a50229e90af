"""Builds the native core. Everything else is declared in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "roundel._kernels._core",
    sources=sorted(glob("csrc/*.cc")),
    depends=sorted(glob("csrc/*.h") + glob("csrc/*.inc")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=[
        "-std=c++17",
        "-O2",
        "-g0",
        "-fno-exceptions",
        "-fno-rtti",
        "-fvisibility=hidden",
        "-fwrapv",  # integer sums wrap, as PyTorch's do
        "-ffp-contract=off",  # a fused multiply-add would round differently on some processors
        "-Wno-psabi",
    ],
    py_limited_api=True,
    optional=True,  # without a compiler, Gloo serves
)

setup(
    ext_modules=[core] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
