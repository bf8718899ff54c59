"""What the stored formats of this package share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VERSION = 1


def check_version(stored: Mapping[str, Any], what: str) -> None:
    if stored["version"] > VERSION:
        raise ValueError(f"{what} has version {stored['version']}; this reads {VERSION}. Upgrade treadle-callbacks.")


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
