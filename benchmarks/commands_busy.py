"""How fast `flowaudio train` is alone and beside a busy process on each core, for each way that OpenMP can wait."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from _commands import logged, measure

ROUNDS = 3
WAYS = {
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "PASSIVE alone": {"OMP_WAIT_POLICY": "PASSIVE"},
    "the commands' own": {},
}


def steps_per_s(run, variables, steps):
    for name in ("checkpoints", "model"):  # The extracted features stay.
        shutil.rmtree(run / name, ignore_errors=True)
    with patch.dict(os.environ, variables):
        settings = [f"run_dir={run}", f"steps={steps}", "log_every=2", "previews.count=0", "inference.every=null"]
        measure("flowaudio", "train", *settings)
    return statistics.median(logged(run, "throughput/steps_per_s").values())


def compare(run, busy_processes, steps):
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy_processes)]
    try:
        rounds = [[steps_per_s(run, variables, steps) for variables in WAYS.values()] for _ in range(ROUNDS)]
    finally:
        for other in others:
            other.kill()
    return map(statistics.median, zip(*rounds, strict=True))


if __name__ == "__main__":
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        quiet, busy = compare(Path(folder), 0, 24), compare(Path(folder), len(os.sched_getaffinity(0)), 8)
    print(f"{'steps a second':20}{'quiet':>8}{'busy':>8}")
    for way, alone, crowded in zip(WAYS, quiet, busy, strict=True):
        print(f"{way:20}{alone:8.2f}{crowded:8.2f}")
