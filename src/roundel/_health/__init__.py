"""Notices ranks that are lost, stalled or deadlocked, and ends the waits for them."""
