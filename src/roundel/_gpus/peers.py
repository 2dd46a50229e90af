"""Checks copies between devices by making some.

A driver can report peer access on a board where such copies deliver garbage, hang, or break the
CUDA context. So they are made in a subprocess, once for each pair.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass

Pair = tuple[str, str]
"""Source and target, as in ("cuda:0", "cuda:1")."""

_PROBE = [sys.executable, "-m", "roundel._gpus.probe"]
_SECONDS_TO_START, _SECONDS_FOR_A_PAIR = 120.0, 30.0
_MOST_CRASHES = 3


@dataclass(frozen=True)
class Verdict:
    problem: str | None  # None if every byte arrived.
    direct: bool | None = None  # Whether the driver offers peer access, if that is known.


_verdicts: dict[Pair, Verdict] = {}
_lock = threading.Lock()


def check(pairs: Iterable[Pair]) -> dict[Pair, Verdict]:
    wanted = list(dict.fromkeys(pairs))
    with _lock:
        for _ in range(_MOST_CRASHES):
            if left := [pair for pair in wanted if pair not in _verdicts]:
                _verdicts.update(zip(left, _probe(left), strict=False))
        unchecked = Verdict(
            f"not checked, because {_MOST_CRASHES} checks before it hung or crashed"
        )
        return {pair: _verdicts.setdefault(pair, unchecked) for pair in wanted}


def _probe(pairs: list[Pair]) -> list[Verdict]:
    """Verdicts in order, up to the first pair that ends the subprocess."""
    command = [*_PROBE, str(_SECONDS_FOR_A_PAIR), *map(",".join, pairs)]
    limit = _SECONDS_TO_START + _SECONDS_FOR_A_PAIR * len(pairs)
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit, check=False
        )
        output, failure = ended.stdout, _failure(ended.returncode, ended.stderr)
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"the check did not end within {limit:g} s"
    except OSError as error:
        output, failure = b"", f"the check could not start: {error}"
    lines = [line for line in output.splitlines() if line.startswith(b"verdict ")]
    return [*(Verdict(**json.loads(line.partition(b" ")[2])) for line in lines), Verdict(failure)]


def _failure(status: int, stderr: bytes) -> str:
    lines = stderr.decode(errors="replace").splitlines()
    if any(line.startswith("Timeout (") for line in lines):
        return f"the copy did not end within {_SECONDS_FOR_A_PAIR:g} s"
    errors = [line for line in lines if "Error: " in line and not line.startswith(" ")]
    return (
        f"the check failed with {errors[-1]:.300}" if errors else f"the check ended with {status}"
    )
