"""Runs nox with nothing installed but Python: `python3 bootstrap.py [nox arguments]`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
RUNNER = ROOT / ".nox" / "_runner"

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Treadle needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    python = RUNNER / "bin" / "python"
    if not (RUNNER / "ready").exists():
        venv.create(RUNNER, clear=True, with_pip=True)
        if status := subprocess.call([python, "-m", "pip", "install", "--quiet", "nox>=2026.10.20"]):
            sys.exit(status)
        (RUNNER / "ready").touch()
    if len(sys.argv) == 1:  # Installing and starting up use one core, so two sessions at a time finish sooner.
        os.environ.setdefault("NOX_PARALLEL", "2")
    sys.exit(subprocess.call([python, "-m", "nox", *sys.argv[1:]], cwd=ROOT))
