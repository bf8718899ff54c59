"""Telling one writing process from another, and whether it has ended."""

import os
import socket
from pathlib import Path
from typing import Any


def identity() -> dict[str, Any]:
    """Describe this process. `machine` is the running kernel, which containers share; `pids` is `pid`'s namespace."""
    host = socket.gethostname()
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pids = str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        machine, pids = host, ""
    return {"host": host, "machine": machine, "pids": pids, "pid": os.getpid()}


def is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
