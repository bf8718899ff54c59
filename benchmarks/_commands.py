"""Runs one of our commands as a process of its own, and reads what a training run logged.

On Linux a child starts with the peak memory of its parent, so a script that measures memory imports no torch.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    peak_mb: float
    cpu_s: float
    wall_s: float


def measure(package, *arguments, folder=None, threads=None):
    command = [sys.executable, "-m", f"treadle.{package}", *map(str, arguments)]
    variables = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    start = time.perf_counter()
    child = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{command} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(peak_bytes / 1e6, usage.ru_utime + usage.ru_stime, time.perf_counter() - start)


def logged(run, name):
    """`{step: value}` of one curve in a run folder."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[name] for row in rows if name in row}


def pace(run):
    names = ("throughput/steps_per_s", "throughput/data_wait_fraction")
    rate, waiting = (statistics.median(logged(run, name).values()) for name in names)
    return f"{rate:.1f} steps a second, waiting for data {waiting:.1%} of the time (medians)"
