"""The public collectives on tensors, in all their forms, and their derivatives."""
