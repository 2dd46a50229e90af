"""`Compression`, and the classes from which scripts derive compressors of their own."""

from horovod.common._conventions import Compressor, NoneCompressor
from roundel import Compression

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(Compressor):
    """Unlike `Compression.fp16`, it rounds even what stays within a host."""

    compress = staticmethod(Compression.fp16.compress)
    decompress = staticmethod(Compression.fp16.decompress)
