"""`python -m treadle.videotokenizer`, which is how torchrun starts the command."""

from treadle.videotokenizer.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
