"""Lays a bucket's tensors out in one flat buffer: rank 0's pieces, then rank 1's, and so on.

So a reduce-scatter or an allgather of the bucket is one operation, whoever holds what.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._engine.request import hash64
from roundel._training.rows import Rows, take_rows
from roundel._training.sharding.placement import Placement


class _Piece(NamedTuple):
    tensor: int  # Its tensor's place in the bucket.
    rows: Rows
    shape: Sequence[int]
    strides: Sequence[int]  # In the parameter's memory format, which fused optimizers require.
    offset: int


class Packing:
    """For `parameters` of one dtype and device. Its methods take tensors that are shaped alike."""

    def __init__(self, parameters: Sequence[Tensor], placement: Placement) -> None:
        self.placement, self._tensors = placement, len(parameters)
        held: list[list[tuple[int, Rows]]] = [[] for _ in range(placement.size)]
        for index, parameter in enumerate(parameters):
            for position, rows in placement.holders[parameter].items():
                held[position].append((index, rows))
        self.counts = [0] * placement.size  # Of each rank's elements.
        self._own: list[_Piece] = []
        self._others: list[_Piece] = []
        self._length = 0
        for position, pairs in enumerate(held):
            for index, rows in pairs:
                form = torch.empty_like(take_rows(parameters[index].detach(), rows), device="meta")
                piece = _Piece(index, rows, form.shape, form.stride(), self._length)
                (self._own if position == placement.position else self._others).append(piece)
                self.counts[position] += form.numel()
                self._length += form.numel()
        self._start = sum(self.counts[: placement.position])
        names = [placement.names[parameter] for parameter in parameters]
        self.context = {"the division among ranks": hash64(repr((names, held)).encode())}

    @staticmethod
    def is_in_place(tensors: Sequence[Tensor]) -> bool:
        """Whether the tensors are their own flat buffer."""
        return len(tensors) == 1 and tensors[0].is_contiguous()

    def pack(self, tensors: Sequence[Tensor], *, only_own: bool = False) -> Tensor:
        if self.is_in_place(tensors):
            return tensors[0].detach().view(-1)
        flat = tensors[0].new_empty(self._length)
        if pieces := self._own if only_own else self._own + self._others:
            torch._foreach_copy_(_in_buffer(flat, pieces), _in_tensors(tensors, pieces))
        return flat

    def unpack(self, flat: Tensor, tensors: Sequence[Tensor], *, skip_own: bool = False) -> None:
        if pieces := self._others if skip_own else self._own + self._others:
            torch._foreach_copy_(_in_tensors(tensors, pieces), _in_buffer(flat, pieces))

    def own_part(self, flat: Tensor) -> Tensor:
        return flat[self._start : self._start + self.counts[self.placement.position]]

    def own_pieces(self, own: Tensor) -> list[Tensor]:
        """This rank's rows of each tensor, as views of a buffer that holds only its part."""
        pieces = [own[:0]] * self._tensors
        for piece, view in zip(self._own, _in_buffer(own, self._own, self._start), strict=True):
            pieces[piece.tensor] = view
        return pieces


def _in_buffer(flat: Tensor, pieces: list[_Piece], start: int = 0) -> list[Tensor]:
    shift = int(flat.storage_offset()) - start
    return [flat.as_strided(piece.shape, piece.strides, piece.offset + shift) for piece in pieces]


def _in_tensors(tensors: Sequence[Tensor], pieces: list[_Piece]) -> list[Tensor]:
    return [take_rows(tensors[piece.tensor].detach(), piece.rows) for piece in pieces]
