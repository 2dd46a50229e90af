"""Ways of moving data between the ranks of one group. `base` has the interface."""
