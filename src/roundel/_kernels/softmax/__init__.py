"""Kernels for softmax cross-entropy over one block of classes."""
