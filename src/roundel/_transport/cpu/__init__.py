"""Transports for CPU tensors: shared memory inside a host, and Gloo or MPI between hosts."""
