"""The launcher's side of a job whose workers come and go."""
