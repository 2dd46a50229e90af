"""Where one forward pass kept its tensors, as plain data and as a table. It knows no framework."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ModulePlacement:
    """The distinct devices of one module's own weights, of its inputs and of its outputs."""

    name: str  # Empty for the model itself.
    kind: str
    weights: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Copy:
    """One transfer between two devices, made while `module` was the innermost one running."""

    module: str
    source: str
    target: str
    nbytes: int


@dataclass(frozen=True)
class PlacementReport:
    """`modules` and `copies` are in the order in which they ran. `str()` gives the tables."""

    modules: tuple[ModulePlacement, ...]
    copies: tuple[Copy, ...]

    def __str__(self) -> str:
        places = _table(
            ("module", "kind", "weights", "inputs", "outputs"),
            [
                (_shown(m.name), m.kind, *map(_listed, (m.weights, m.inputs, m.outputs)))
                for m in self.modules
            ],
        )
        if not self.copies:
            return f"{places}\n\nNo copies between devices."
        copies = _table(
            ("copy in", "from", "to", "times", "bytes each"),
            [
                (_shown(c.module), c.source, c.target, f"{times:,}", f"{c.nbytes:,}")
                for c, times in Counter(self.copies).items()
            ],
        )
        count = "1 copy" if len(self.copies) == 1 else f"{len(self.copies):,} copies"
        return f"{places}\n\n{copies}\n{count}, {sum(c.nbytes for c in self.copies):,} bytes."


def _shown(name: str) -> str:
    return "(model)" if not name else name if name.isprintable() else repr(name)


def _listed(devices: Sequence[str]) -> str:
    return ", ".join(devices) or "-"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
