"""`python -m treadle.flowaudio`, which is how torchrun starts the command."""

import sys

from treadle.flowaudio.cli import main

if __name__ == "__main__":
    sys.exit(main())
