"""Arithmetic on flat buffers: the native CPU core, Triton kernels, and their PyTorch twins."""
