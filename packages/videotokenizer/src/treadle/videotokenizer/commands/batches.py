"""Matching a command's inputs with its outputs, and working through them on one rank or several."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from treadle.callbacks import progress_bar
from treadle.trainloop import Ranks

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    source: Path
    output: Path


def single_job(source: Path, output: Path) -> Job:
    if output.exists() and source.exists() and output.samefile(source):
        raise ValueError(f"{output} is the input itself. Choose another output.")
    return Job(source, output)


def batch_jobs(
    inputs: Sequence[Path], folder: Path, find: Callable[[Path], list[Path]], rename: Callable[[str], str]
) -> list[Job]:
    """A job for each file that `inputs` name. The outputs repeat the inputs' tree inside `folder`."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but a batch needs a folder as its output.")
    # `absolute` would keep "..", and `resolve` would follow a dataset's links out of its tree.
    named = [Path(os.path.abspath(path)) for path in inputs]  # noqa: PTH100
    inside = Path(os.path.abspath(folder))  # noqa: PTH100
    sources: dict[Path, Path] = {}
    passed_over: dict[Path, Path] = {}
    for given, path in zip(inputs, named, strict=True):
        for found in find(given):
            whole = Path(os.path.abspath(found))  # noqa: PTH100
            # An output folder within an input folder is not read, as it may hold earlier results. Nor is it replaced.
            (passed_over if path in inside.parents and whole.is_relative_to(inside) else sources)[whole] = found
    if not sources:
        raise ValueError(f"All the inputs lie in the output folder {folder}. Choose another one.")
    root = os.path.commonpath([*(path.parent for path in sources), *filter(Path.is_dir, named)])
    jobs: dict[Path, Job] = {}
    for whole, found in sources.items():
        output = folder / whole.relative_to(root).with_name(rename(whole.name))
        if output in jobs:
            raise ValueError(f"{jobs[output].source} and {found} would both become {output}. Rename one.")
        jobs[output] = single_job(found, output)
    files = {path.resolve() for path in (*sources, *passed_over)}
    for job in jobs.values():
        if job.output.resolve() in files:
            raise ValueError(f"The output of {job.source} would replace the input {job.output}. Choose another folder.")
    return list(jobs.values())


class Worker:
    """Runs this rank's share of the jobs, and shows how far each has come."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._label, self._done, self._bars = "", 0, ExitStack()
        self._advance: Callable[[int], None] | None = None

    def report(self, done: int, total: int) -> None:
        if self._advance is None:  # Only now is the file's length known.
            self._advance = self._bars.enter_context(progress_bar(self._label, total, show=self._ranks.is_main))
        self._advance(done - self._done)
        self._done = done

    def run(self, jobs: Job | list[Job], work: Callable[[Job], None]) -> None:
        """Print each output when it is there. In a batch, a bad file is named and the others are still done."""
        if isinstance(jobs, Job):
            if self._ranks.is_main:
                self._do(jobs, work, jobs.source.name)
            return
        share, failures = jobs[self._ranks.rank :: self._ranks.world_size], 0
        for number, job in enumerate(share, start=1):
            try:
                self._do(job, work, f"{number}/{len(share)} {job.source.name}")
            except (ValueError, OSError) as error:
                logger.error("failed: %s", error)
                failures += 1
        # Every rank waits here: one that left with an error would make torchrun stop the others.
        failures = sum(self._ranks.gather(failures))
        if failures and self._ranks.is_main:
            raise ValueError(f"{failures} of {len(jobs)} files failed, as named above. The others are done.")

    def _do(self, job: Job, work: Callable[[Job], None], label: str) -> None:
        self._label, self._done, self._advance = label, 0, None
        try:
            with self._bars:
                work(job)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise OSError(f"{job.source} ran out of memory. Lower --chunk-frames, or pass --tile 512.") from error
        print(job.output, flush=True)
