"""How long each command takes to answer `--help`, beside a Python that does nothing."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 11

if __name__ == "__main__":
    commands = {"python -c pass": [sys.executable, "-c", "pass"]}
    for line in ("treadle-checkpoint --help", "videotokenizer train --help", "flowaudio generate --help"):
        program, *arguments = line.split()
        commands[line] = [Path(sys.executable).with_name(program), *arguments]
    times = {line: [] for line in commands}
    for _ in range(ROUNDS):
        for line, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            times[line].append(time.perf_counter() - start)
    for line, taken in times.items():
        print(f"{line:30}{statistics.median(taken):.3f} s")
