"""Starts ranks, on this host and over ssh, and sees them to their end.

`agent` is the parent of a host's ranks, and `connection` is the launcher's end of it. A `crew` is
the connections, the store and the output of one job, and knows workers but not ranks.
`supervisor` runs a job of fixed size on a crew, and `elastic` one whose workers come and go.
"""
