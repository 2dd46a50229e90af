"""What GPUs this host has, and whether copies between them can be trusted."""
