"""A folder of checkpoints, each named after its step."""

import itertools
import re
from pathlib import Path

from roundel.checkpoint import _format

_WHOLE = re.compile(r"step-(\d{8,})")
_UNFINISHED = re.compile(r"\.step-\d{8,}\.partial")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def steps_in(folder: Path) -> list[int]:
    """The newest first."""
    matches = (_WHOLE.fullmatch(path.name) for path in folder.glob("step-*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def prune(folder: Path, step: int, keep: int | None) -> None:
    """After the save of `step`, delete all but the last `keep`."""
    if keep is not None:
        for old in [each for each in steps_in(folder) if each <= step][keep:]:
            _format.delete(path_of(folder, old))


def delete_unfinished(folder: Path) -> None:
    """Make room by deleting what killed saves have left."""
    for path in folder.glob(".step-*"):
        if _UNFINISHED.fullmatch(path.name):
            _format.delete(path)


def set_aside(path: Path) -> Path:
    """Rename a damaged checkpoint, so that it is neither tried again nor counted as kept."""
    names = (f"{path.name}.damaged{f'-{n}' if n else ''}" for n in itertools.count())
    return path.rename(next(new for name in names if not (new := path.with_name(name)).exists()))
