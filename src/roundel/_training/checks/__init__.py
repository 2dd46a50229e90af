"""Checks that run during training: non-finite gradients, and replicas that differ."""
