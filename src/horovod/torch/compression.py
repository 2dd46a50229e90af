"""`Compression`, and the classes from which scripts derive compressors of their own."""

from roundel._collectives.compression import Compression

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class Compressor:
    """A subclass has `compress(tensor) -> (tensor, ctx)` and `decompress(tensor, ctx)`."""


class NoneCompressor(Compressor):
    compress = staticmethod(Compression.none.compress)
    decompress = staticmethod(Compression.none.decompress)


class FP16Compressor(Compressor):
    """Unlike `Compression.fp16`, it rounds even what stays within a host."""

    compress = staticmethod(Compression.fp16.compress)
    decompress = staticmethod(Compression.fp16.decompress)
