"""The `roundel` command."""
