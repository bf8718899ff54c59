"""`python -m treadle.flowaudio`, which is how torchrun starts the command."""

from treadle.flowaudio.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
