"""`roundel bench`: Roundel beside its peers, on this machine."""

import importlib
import pkgutil
from typing import Any

from roundel import _bench


def register(commands: Any) -> None:
    about = "measure Roundel beside the peers that are installed"
    parser = commands.add_parser("bench", help=about, description=about.capitalize() + ".")
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for found in pkgutil.iter_modules(_bench.__path__):
        module = importlib.import_module(f"{_bench.__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(benchmarks)
