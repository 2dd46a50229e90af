"""Starts ranks, on this host and over ssh, and sees them to their end.

An agent, in `remote`, is the parent of a host's ranks. A `WorkerPool` holds one job's connections
to its agents, its store and its output, and knows workers but not ranks. `supervisor` runs a job
of fixed size on a pool, and `elastic` runs one whose workers come and go.
"""
