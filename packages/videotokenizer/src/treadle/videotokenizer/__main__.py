"""`python -m treadle.videotokenizer`, which is how torchrun starts the command."""

import sys

from treadle.videotokenizer.cli import main

if __name__ == "__main__":
    sys.exit(main())
