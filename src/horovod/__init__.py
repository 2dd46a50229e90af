"""Horovod's interface, served by Roundel."""
