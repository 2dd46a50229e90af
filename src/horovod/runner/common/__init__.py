"""Helpers that outside code imports from Horovod."""
