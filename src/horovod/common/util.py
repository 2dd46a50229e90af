"""Helpers that outside code imports from here."""

import contextlib
import os
from collections.abc import Iterator, Mapping

__all__ = ["env"]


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
