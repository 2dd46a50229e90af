"""A list of contiguous tensors, addressed as though it were one flat buffer."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from roundel._kernels import native


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor, whatever strides its axes of length one carry."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def even_counts(total: int, parts: int) -> list[int]:
    """Split `total` as evenly as can be, the larger parts first."""
    share, extra = divmod(total, parts)
    return [share + 1] * extra + [share] * (parts - extra)


def span_of(length: int, position: int, size: int) -> range:
    """The indices that one of `size` ranks gets. The first ranks get one more than the rest."""
    counts = even_counts(length, size)
    begin = sum(counts[:position])
    return range(begin, begin + counts[position])


class TensorList:
    """With `raw`, the elements are bytes and the tensors may differ in dtype."""

    def __init__(self, tensors: Sequence[Tensor], *, raw: bool = False) -> None:
        self._tensors = tensors
        self._raw = raw
        self._ends = list(accumulate([t.nbytes if raw else t.numel() for t in tensors]))
        self.dtype = torch.uint8 if raw else tensors[0].dtype
        self.length = self._ends[-1]
        self._spans = b""

    @property
    def spans(self) -> bytes:
        """The tensors as the native core reads them."""
        self._spans = self._spans or native.spans(self._tensors, self._ends)
        return self._spans

    def pieces(self, start: int, count: int) -> Iterator[Tensor]:
        """Flat views of the `count` elements from `start` on. None of them is empty."""
        index = bisect_right(self._ends, start)
        at, stop = start, start + count
        while at < stop:
            first, end = self._ends[index - 1] if index else 0, min(self._ends[index], stop)
            if end > at:
                tensor = self._tensors[index]
                whole = as_bytes(tensor) if self._raw else tensor.view(-1)
                yield whole[at - first : end - first]
            at, index = end, index + 1

    def beside(self, start: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair each piece of the tensors from `start` on with the same stretch of `flat`."""
        at = 0
        for piece in self.pieces(start, flat.numel()):
            yield piece, flat[at : (at := at + piece.numel())]

    def write(self, start: int, flat: Tensor) -> None:
        """Copy `flat` to the tensors from `start` on."""
        if pairs := list(self.beside(start, flat)):
            pieces, values = zip(*pairs, strict=True)
            torch._foreach_copy_(pieces, values)
