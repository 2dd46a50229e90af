"""Random numbers that depend on a sample's place in the run, and on nothing that came before."""

import contextlib
import hashlib
import random
import struct
from collections.abc import Iterator

import numpy as np
import torch


def seeds_for(*key: object) -> tuple[int, ...]:
    """Three unrelated 32-bit seeds."""
    return struct.unpack("<3I", hashlib.blake2b(repr(key).encode(), digest_size=12).digest())


def seed_globals(*key: object) -> None:
    """Seed the global generators of Python, NumPy and PyTorch's CPU."""
    # All three are Mersenne twisters, so one seed could make them draw the same numbers.
    for_python, for_numpy, for_torch = seeds_for(*key)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)


@contextlib.contextmanager
def keeping_globals() -> Iterator[None]:
    """Put the global generators back as they were, so that the training loop sees no change."""
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    of_torch = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
