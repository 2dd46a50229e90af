"""Helpers that outside code imports from here."""

import contextlib
import importlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping

from horovod.common import basics

__all__ = [
    "env",
    "gloo_built",
    "gpu_available",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
]


def mpi_built(verbose: bool = False) -> bool:
    """Whether mpi4py is installed. `verbose` has no effect, here and below."""
    return basics.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    """Whether PyTorch has Gloo."""
    return basics.gloo_built()


def nccl_built(verbose: bool = False) -> bool:
    """Whether PyTorch has NCCL."""
    return bool(basics.nccl_built())


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether "torch", "tensorflow" or "mxnet" is installed and finds a GPU. This imports it."""
    gpus = {
        "torch": lambda torch: torch.cuda.is_available(),
        "tensorflow": lambda tf: tf.config.list_physical_devices("GPU"),
        "mxnet": lambda mx: mx.context.num_gpus(),
    }.get(ext_base_name)
    if not gpus or not importlib.util.find_spec(ext_base_name):
        return False
    return bool(gpus(importlib.import_module(ext_base_name)))


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Whether the version `ver` is `target` or later. 2.6.0rc1 comes before 2.6.0.

    Raises:
        ValueError: If `ver` is no version, or `target` is not of the form "2.6.0".
    """
    if not isinstance(target, str) or not re.fullmatch(r"\d+\.\d+\.\d+", target):
        raise ValueError(f'The target must be of the form "2.6.0", not {target!r:.80}.')
    pattern = r"v?(\d+)(?:\.(\d+))?(?:\.(\d+))?[-._]?(a|b|rc|dev)?"
    if not isinstance(ver, str) or not (found := re.match(pattern, ver)):
        raise ValueError(f'The version must be a string such as "2.6.0", not {ver!r:.80}.')
    *numbers, early = found.groups("")
    own, wanted = [int(n or 0) for n in numbers], [*map(int, target.split("."))]
    return own > wanted if early else own >= wanted


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Set environment variables for the length of a block. One given as None is left as it is."""
    given = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ.get(name) for name in given}
    try:
        _assign(given)
        yield
    finally:
        _assign(before)


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
