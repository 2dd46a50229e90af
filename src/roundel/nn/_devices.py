"""Pickles from release 0.1.0 name their classes by these modules, which have moved."""

import sys

from roundel.nn import _guard
from roundel.nn._batch_norm import layer
from roundel.nn._data_parallel import parallel
from roundel.nn._placement import place, report

_MOVED = {
    "batch_norm": layer,
    "guard": _guard,
    "parallel": parallel,
    "placement": place,
    "report": report,
}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})
