"""Random matrices of which any part can be drawn without drawing the rest."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

# A tile has a generator of its own. Changing these changes the weights that a seed gives.
_TILE_COLUMNS, _TILE_ELEMENTS = 512, 1 << 17


def draw_seed() -> int:
    """From the CPU's default generator, which advances alike on every rank."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def fill_uniform(
    out: Tensor, seed: int, width: int, rows: range, columns: range, low: float, high: float
) -> None:
    fill(out, seed, width, rows, columns, functools.partial(_uniform, low, high))


def _uniform(low: float, high: float, tile: Tensor, generator: torch.Generator) -> None:
    tile.uniform_(low, high, generator=generator)


def fill(
    out: Tensor, seed: int, width: int, rows: range, columns: range, draw: Callable[..., object]
) -> None:
    """Set `out` to those rows and columns of the seed's matrix, which has `width` columns."""
    across = min(width, _TILE_COLUMNS)
    down, tiles_across = _TILE_ELEMENTS // across, -(-width // across)
    generator = torch.Generator(out.device)
    tile = torch.empty(down, across, dtype=torch.float32, device=out.device)
    for i, rows_in_tile, rows_in_out in _overlaps(rows, down):
        for j, columns_in_tile, columns_in_out in _overlaps(columns, across):
            generator.manual_seed(seed + i * tiles_across + j)
            draw(tile, generator=generator)
            out[rows_in_out, columns_in_out] = tile[rows_in_tile, columns_in_tile]


def _overlaps(span: range, step: int) -> list[tuple[int, slice, slice]]:
    """Each tile that `span` touches: its number, and the overlap's place in it and in `span`."""
    found = []
    for edge in range(span.start // step * step, span.stop, step):
        begin, end = max(edge, span.start), min(edge + step, span.stop)
        in_tile, in_span = (
            slice(begin - edge, end - edge),
            slice(begin - span.start, end - span.start),
        )
        found.append((edge // step, in_tile, in_span))
    return found
