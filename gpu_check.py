"""Run the GPU tests and the benchmarks within ten minutes, and write one report. It needs no network.

It uses the Python environment that it is run in. docs/guides/gpus.md says what that needs.
"""

import argparse
import contextlib
import getpass
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent
MACHINE = "The machine"
# With -v each result is named at once, and so survives a kill.
PYTEST = (
    "-m pytest -v --no-header --tb=short --disable-warnings --continue-on-collection-errors -p no:cacheprovider "
    "-m '{marker} and not hub and not parity and not published'"
)
SPEED = "benchmarks/videotokenizer_speed.py --device {device} --rounds 3"
# Each part's name, its budget in seconds, and its arguments to Python. Time that a part leaves goes to the next.
PARTS = [
    (MACHINE, 20, "benchmarks/_machine.py {device}"),
    ("Tests of trainloop", 35, f"{PYTEST} packages/trainloop/tests"),
    ("Tests of checkpointing", 25, f"{PYTEST} packages/checkpointing/tests"),
    ("Tests of callbacks", 40, f"{PYTEST} packages/callbacks/tests"),
    ("Tests of videotokenizer", 60, f"{PYTEST} packages/videotokenizer/tests"),
    ("Tests of flowaudio", 60, f"{PYTEST} packages/flowaudio/tests"),
    ("Tests across packages", 30, f"{PYTEST} tests"),
    ("The loop's speed", 30, "benchmarks/trainloop_overhead.py overhead --device {device} --rounds 21"),
    ("Checkpoints' speed", 70, "benchmarks/checkpointing_speed.py --device {device} --rounds 1"),
    ("The tokenizer's speed", 45, SPEED + " --cases coding laptop full"),
    ("Wan's speed", 30, SPEED + " --cases wan-coding wan-training --side {wan_side}"),
    ("Flowaudio's speed", 35, "benchmarks/flowaudio_speed.py --device {device} --no-graph --no-diffusers"),
    ("Flowaudio's speed as a CUDA graph", 80, "benchmarks/flowaudio_speed.py --device {device} --no-diffusers"),
]
_GRACE_S = 3  # The end of each budget, in which an interrupted pytest can list its failures.
_MAX_CHARACTERS = 30_000  # Of each part's output.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|CREDENTIALS?|KEY)(_|$)", re.IGNORECASE)


def check(parts, device, report):
    """Run the parts, and return whether all passed. The report is written after each, so an interruption keeps it."""
    marker, wan_side = ("gpu", 256) if device == "cuda" else ("cpu", 16)  # A CPU takes minutes for Wan at 256.
    title = "GPU check" if device == "cuda" else "Rehearsal of the GPU check on a CPU"
    rows, sections, outcomes = ["| part | result | seconds |", "|---|---|---|"], [], []
    deadline = time.monotonic()
    for name, budget_s, arguments in parts:
        start, deadline = time.monotonic(), deadline + budget_s
        arguments = arguments.format(device=device, marker=marker, wan_side=wan_side)
        outcome, output = run_python(shlex.split(arguments), deadline - start - _GRACE_S)
        outcomes.append(outcome)
        rows.append(f"| {name} | {outcome} | {time.monotonic() - start:.0f} |")
        sections.append(f"## {name}\n\n````text\n{anonymous(output)[-_MAX_CHARACTERS:].strip()}\n````")
        report.write_text("\n\n".join([f"# {title}", "\n".join(rows), *sections]) + "\n", encoding="utf-8")
        print(f"{name}: {outcome}", flush=True)
        if name == MACHINE and outcome.startswith("failed"):  # There is no torch or no GPU, which every part needs.
            print(output.strip())
            break
    return set(outcomes) == {"passed"}


def run_python(arguments, limit_s):
    """Return how a Python process ended, and what it printed. It gets none of the secrets in the environment."""
    variables = {name: value for name, value in os.environ.items() if not _SECRET.search(name)} | _OFFLINE
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log, process_group=0)
        try:
            status = process.wait(limit_s)
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            end(process)
        log.seek(0)
        return outcome, log.read()


def end(process):
    """Interrupt a process and its children, and kill those that linger."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        os.killpg(process.pid, signal.SIGKILL)


def anonymous(text):
    """Take out the paths, names and addresses that tell whose machine this is, and anything like a token."""
    folders = {str(ROOT): "<repository>", sys.prefix: "<environment>", sys.base_prefix: "<python>"}
    folders[str(Path.home())] = "<home>"
    for folder in sorted(folders.keys() - {"/"}, key=len, reverse=True):
        text = text.replace(folder, folders[folder])
    names = {socket.gethostname().partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name, label in names.items():
        domain = r"(\.[\w-]+)*" if label == "<host>" else ""
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_]){domain}", label, text, flags=re.IGNORECASE)
    text = re.sub(r"\b(?!127\.)\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}", "<token>", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    args = parser.parse_args()
    args.output.write_text("")  # A path that cannot be written fails now.
    passed = check(PARTS, args.device, args.output)
    print(f"The report is {args.output}. Please read it before you send it.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
