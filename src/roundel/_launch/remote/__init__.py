"""The agent that starts a host's ranks, and the launcher's connection to it."""
