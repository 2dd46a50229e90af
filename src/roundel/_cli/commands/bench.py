"""`roundel bench`: Roundel beside its peers, on this machine."""

import importlib
import pkgutil
from typing import Any

from roundel import _bench


def register(commands: Any, listed_only: bool = False) -> None:
    """With `listed_only` the benchmarks are left out, since they import PyTorch."""
    about = "measure Roundel beside the peers that are installed"
    parser = commands.add_parser("bench", help=about, description=about.capitalize() + ".")
    if listed_only:
        return
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for found in pkgutil.iter_modules(_bench.__path__):
        module = importlib.import_module(f"{_bench.__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(benchmarks)
