"""The sharded optimizer, in which each rank keeps and updates a part of the optimizer's state.

A `placement` says which rank holds which rows of each parameter's state. The update `policy` runs
the optimizer's own step on those rows and gathers the new weights (`stepping`). With
shard="gradients", `scattering` leaves each rank with only its rows of the gradients. `parts` cuts
and joins saved state, and `meetings` lets a rank in join() go on updating its rows.
"""
