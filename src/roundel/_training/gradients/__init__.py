"""The way of a gradient from autograd to the other ranks and back.

A hook (`hooks`) tells an optimizer's `tracker` that backward has made a gradient. Gradients travel
in `buckets`, which a `bucket_queue` hands to a gradient `sync` as they fill. A `summary` follows
them, and then the queue leaves the results in the parameters.
"""
