"""Transports for CUDA tensors: NCCL between GPUs, and CUDA IPC on a shared one."""
