"""Layers that are too large to replicate, so that each rank holds a part: its shard."""
