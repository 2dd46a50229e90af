"""Watches a job that is running: names its slow rank, and answers `roundel top`."""
