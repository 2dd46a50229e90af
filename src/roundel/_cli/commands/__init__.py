"""One module for each subcommand. Its `register(commands)` adds a parser and sets `run`."""
