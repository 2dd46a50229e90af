"""Agreement on which operations run next, and running them.

Each group of ranks has an `Engine`, which holds its queue. `agreement` decides what every rank has
submitted, and the `executor` runs that on a transport.
"""
