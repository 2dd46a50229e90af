"""Kernels for softmax cross-entropy, over a block of classes or over a block of rows."""
