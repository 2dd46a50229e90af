"""`Checkpointer`, which saves a training run as it goes and resumes it exactly."""
