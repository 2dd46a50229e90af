"""`python -m roundel` is the `roundel` command."""

from roundel._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
