"""Benchmarks. Each module with a `register(benchmarks)` is a subcommand of `roundel bench`."""
