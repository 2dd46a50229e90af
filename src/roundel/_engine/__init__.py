"""Agreement on what runs next, fusion, and the detection of failures.

A `Job` is the processes that met at a rendezvous. Each group of them has an `Engine`, and one
`Watchdog` looks after them all.
"""
