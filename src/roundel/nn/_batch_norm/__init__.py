"""Batch normalization over a batch that is spread across devices and ranks."""
