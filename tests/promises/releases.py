"""Runs one command or script on release 0.1 and on today's code, and compares what the two leave.

The tests load this module as a pytest plugin, for the fixtures `old`, `new` and `media`. They import it first, so
pytest cannot rewrite its assertions, and would warn of that without this word: PYTEST_DONT_REWRITE.
"""

import collections
import contextlib
import io
import json
import math
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import pytest

from conftest import Job

RELEASE = "79cbc00"
ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(__file__).resolve().parent / "scripts"
PACKAGES = ("callbacks", "checkpointing", "flowaudio", "trainloop", "videotokenizer")
COMMANDS = {
    "flowaudio": "treadle.flowaudio.cli",
    "treadle-checkpoint": "treadle.checkpointing.cli",
    "videotokenizer": "treadle.videotokenizer.cli",
}
NOT_FINISHED = 75
# Under DDP, today's code sums a step's loss over the ranks together with the gradients, in float32. 0.1 summed it in
# float64. No weight depends on that sum. These paths hold it, and the last adds it up over the steps since a report.
LOSS_IN_FLOAT32 = {"spike_rollback:good:*": 1e-7, "*.jsonl:train/loss:*:1": 1e-7, "metrics:*:means:loss:0": 1e-5}


@dataclass(frozen=True)
class Stop:
    """Interrupts a job with SIGTERM in its optimizer's `update`, counted from 1.

    With `kill_after`, the job waits there until that path exists, and gets SIGKILL instead. With `kill_after` alone, it
    gets SIGKILL at the first file that it opens once that path exists.
    """

    update: int | None = None
    kill_after: str | None = None


@dataclass(frozen=True)
class Outcome:
    """What rank 0 printed, and how many updates its busiest optimizer made."""

    stdout: str
    stderr: str
    updates: int


@dataclass(frozen=True)
class Code:
    """One version of Treadle. `packages` has the folder that each of its packages must be imported from."""

    packages: Mapping[str, Path]
    search_first: tuple[str, ...]
    scratch: Path

    def run(self, folder, *command, ranks=1, stop=None):
        """Run a script or one of `COMMANDS` in new processes, with `folder` as their working folder.

        Each string in `command` is split into words as a shell would split it. Paths and numbers are one word each.
        """
        folder.mkdir(parents=True, exist_ok=True)
        words = [word for part in command for word in (shlex.split(part) if isinstance(part, str) else [str(part)])]
        arguments = (self, folder, words, stop)
        job = Job(_run_rank, arguments, ranks, Path(tempfile.mkdtemp(dir=self.scratch)))
        try:
            if stop and stop.kill_after:
                assert job.wait() == [-signal.SIGKILL] * ranks, job.stderr()
                return None
            assert job.wait_for_first() == 0, job.stderr()  # The other ranks would wait for a failed one.
            statuses, stdouts, updates = zip(*job.results(), strict=True)
            assert statuses == (NOT_FINISHED if stop else 0,) * ranks, job.stderr()
            return Outcome(stdouts[0], job.stderr(), updates[0])
        finally:
            job.kill()

    def check_imports(self):
        """Fail unless this process has imported Treadle, and every module of it from this version."""
        files = {name: module.__file__ for name, module in sys.modules.copy().items() if name.startswith("treadle.")}
        assert files, "Nothing of Treadle was imported."
        for name, file in files.items():
            assert Path(file).is_relative_to(self.packages[name.split(".")[1]]), f"{name} came from {file}."


def _run_rank(code, folder, command, stop):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    assert "treadle" not in sys.modules
    # Of a namespace package's portions, the first on the path wins. The variable is for the job's own children.
    sys.path[:0] = code.search_first
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*code.search_first, os.environ.get("PYTHONPATH")]))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)
    updates = collections.Counter()

    def count(optimizer, *unused):
        updates[optimizer] += 1
        if stop and updates[optimizer] == stop.update:
            code.check_imports()
            while stop.kill_after and not Path(stop.kill_after).exists():
                time.sleep(0.01)
            signal.raise_signal(signal.SIGKILL if stop.kill_after else signal.SIGTERM)

    def watch(event, unused):
        if event == "open" and Path(stop.kill_after).exists():
            code.check_imports()
            signal.raise_signal(signal.SIGKILL)

    register_optimizer_step_post_hook(count)
    if stop and stop.update is None:
        sys.addaudithook(watch)
    sys.argv, status = command, 0
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        try:
            if command[0] in COMMANDS:
                status = __import__(COMMANDS[command[0]], fromlist=["main"]).main()
            else:
                runpy.run_path(command[0], run_name="__main__")
        except SystemExit as exit:
            status = exit.code
    code.check_imports()
    return status or 0, stdout.getvalue(), max(updates.values(), default=0)


@pytest.fixture(scope="session")
def release_tree(tmp_path_factory):
    """The packages and the examples of release 0.1."""
    folder = tmp_path_factory.mktemp("release").resolve()
    paths = ["examples", *(f"packages/{name}/src" for name in PACKAGES)]
    archive = subprocess.run(["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        advice = "If this clone is shallow, run `git fetch --unshallow`."
        pytest.exit(f"These tests need commit {RELEASE}. {advice} git says: {archive.stderr.decode().strip()}", 1)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def old(release_tree, tmp_path_factory):
    """Release 0.1."""
    sources = {name: release_tree / "packages" / name / "src" for name in PACKAGES}
    packages = {name: source / "treadle" / name for name, source in sources.items()}
    return Code(packages, tuple(map(str, sources.values())), tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    """Today's code, as it is installed."""
    packages = {name: Path(find_spec(f"treadle.{name}").origin).parent for name in PACKAGES}
    return Code(packages, (), tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="session")
def media(old, tmp_path_factory):
    """A folder that holds a user's `videos/` and captioned `media/`."""
    folder = tmp_path_factory.mktemp("media")
    old.run(folder, SCRIPTS / "write_media.py")
    return folder


@dataclass(frozen=True)
class Upgrade:
    """The working folders of a run that 0.1 finished, and of one that 0.1 began and today's code finished."""

    unbroken: Path
    upgraded: Path
    printed_unbroken: Outcome
    printed_upgraded: Outcome

    def checkpoint_differences(self, path):
        """Compare the last checkpoints in `path`."""
        from treadle.checkpointing import read_checkpoint

        return differences(*(read_checkpoint(folder / path).state for folder in (self.unbroken, self.upgraded)))

    def file_differences(self, pattern):
        """Compare the files that match `pattern`. Both folders must have the same ones."""
        names = [sorted(path.relative_to(f) for path in f.glob(pattern)) for f in (self.unbroken, self.upgraded)]
        assert names[0] == names[1] != [], names
        return differences(*({str(name): read(f / name) for name in names[0]} for f in (self.unbroken, self.upgraded)))


def upgrade_midway(old, new, folder, *command, stop, resumes_from, inputs=None, ranks=1):
    """Let 0.1 run `command` to its end. In another folder, stop 0.1 midway and give the command to today's code."""
    unbroken, upgraded = folder / "unbroken", folder / "upgraded"
    for each in (unbroken, upgraded) if inputs else ():
        shutil.copytree(inputs, each)
    whole = old.run(unbroken, *command, ranks=ranks)
    old.run(upgraded, *command, ranks=ranks, stop=stop)
    rest = new.run(upgraded, *command, ranks=ranks)
    # A run that started again from step 0 would end on the same bits too.
    assert 0 < rest.updates == whole.updates - resumes_from, f"{rest.updates} of {whole.updates}: {rest.stderr}"
    assert "The run goes on" not in rest.stderr, rest.stderr  # That warning says that a setting has changed.
    return Upgrade(unbroken, upgraded, whole, rest)


def read(path):
    """The values in a file. A log of metrics is read as `{name: [(step, value), ...]}`, without its timings."""
    import torch
    import yaml
    from safetensors.torch import load_file

    if path.suffix == ".jsonl":
        curves = collections.defaultdict(list)
        for line in map(json.loads, path.read_text().splitlines()):
            for name in line.keys() - {"step", "time"}:
                curves[name].append((line["step"], line[name]))
        return {name: curve for name, curve in curves.items() if not name.startswith("throughput/")}
    if path.name == "config.json":  # A model folder's `id` is a digest of its config, to which keys may be added.
        return {key: value for key, value in json.loads(path.read_text()).items() if key != "id"}
    if path.suffix in (".json", ".yaml"):
        return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())
    return {".safetensors": load_file, ".pt": torch.load}[path.suffix](path)


def differences(old, new, path=""):
    """Return `{path: largest absolute difference}` for each value in `old` that `new` does not repeat exactly.

    `new` may have further keys. A missing value, or one of another type or shape, differs by infinity.
    """
    import numpy as np
    import torch

    if isinstance(old, Mapping) and isinstance(new, Mapping):
        found = {f"{path}{key}": math.inf for key in old if key not in new}
        for key in old.keys() & new.keys():
            found |= differences(old[key], new[key], f"{path}{key}:")
        return found
    if type(old) is not type(new):
        size = math.inf
    elif isinstance(old, list | tuple) and len(old) == len(new):
        return differences(dict(enumerate(old)), dict(enumerate(new)), path)
    elif isinstance(old, torch.Tensor | np.ndarray):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            size = math.inf
        else:
            old, new = (torch.as_tensor(each).double() for each in (old, new))
            size = 0 if old.equal(new) else (old - new).abs().nan_to_num(math.inf, math.inf).max().item()
    else:
        size = 0 if old == new else abs(old - new) if isinstance(old, float) else math.inf
    return {path.removesuffix(":"): size} if size != 0 else {}


def beyond(tolerances, found):
    """Return the differences that exceed `{glob of paths: tolerance}`. A path that no glob matches must be exact."""

    def allowed(path):
        return max((size for pattern, size in tolerances.items() if fnmatchcase(path, pattern)), default=0)

    return {path: size for path, size in found.items() if not size <= allowed(path)}
