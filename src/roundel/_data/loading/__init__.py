"""`roundel.DataLoader`: equal steps on all ranks, and a position that can be saved."""
