"""Matching a command's inputs with its outputs, and working through them on one rank or several."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from treadle.callbacks import progress_bar
from treadle.trainloop import Ranks
from treadle.videotokenizer.commands.file_coder import ProgressBar

log = logging.getLogger(__name__)


class FileTask(NamedTuple):
    source: Path
    output: Path


def single_task(inputs: Sequence[Path], output: Path) -> FileTask:
    if len(inputs) > 1:
        raise ValueError(f"{len(inputs)} inputs cannot all go to {output}. Name a folder as the output.")
    if output.exists() and inputs[0].exists() and output.samefile(inputs[0]):
        raise ValueError(f"{output} is the input itself. Choose another output.")
    return FileTask(inputs[0], output)


def batch_tasks(
    inputs: Sequence[Path], folder: Path, find: Callable[[Path], list[Path]], rename: Callable[[str], str]
) -> list[FileTask]:
    """Return a task for each file that `inputs` name. The outputs repeat the inputs' tree inside `folder`."""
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
    tasks: dict[Path, FileTask] = {}
    for whole, found in sources.items():
        output = folder / whole.relative_to(root).with_name(rename(whole.name))
        if output in tasks:
            raise ValueError(f"{tasks[output].source} and {found} would both become {output}. Rename one.")
        tasks[output] = single_task([found], output)
    files = {path.resolve() for path in (*sources, *passed_over)}
    for task in tasks.values():
        if task.output.resolve() in files:
            raise ValueError(
                f"The output of {task.source} would replace the input {task.output}. Choose another folder."
            )
    return list(tasks.values())


def run_tasks(ranks: Ranks, tasks: FileTask | list[FileTask], work: Callable[[FileTask, ProgressBar], None]) -> None:
    """Do this rank's share of the tasks, and print each output. In a batch, a bad file does not stop the others."""

    def run(task: FileTask, label: str) -> None:
        try:
            work(task, partial(progress_bar, label, show=ranks.is_main))
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise OSError(f"{task.source} ran out of memory. Lower --chunk-frames, or pass --tile 512.") from error
        print(task.output, flush=True)

    if isinstance(tasks, FileTask):
        if ranks.is_main:
            run(tasks, tasks.source.name)
        return
    share, failures = tasks[ranks.rank :: ranks.world_size], 0
    for number, task in enumerate(share, start=1):
        try:
            run(task, f"{number}/{len(share)} {task.source.name}")
        except (ValueError, OSError) as error:
            log.error("failed: %s", error)
            failures += 1
    # Every rank waits here: one that left with an error would make torchrun stop the others.
    failures = sum(ranks.gather(failures))
    if failures and ranks.is_main:
        raise ValueError(f"{failures} of {len(tasks)} files failed, as named above. The others are done.")
