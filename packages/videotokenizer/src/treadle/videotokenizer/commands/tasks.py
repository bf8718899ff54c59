"""Matching a command's inputs with its outputs, and working through them on one rank or several."""

import errno
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle.callbacks import progress_bar
from treadle.trainloop import Ranks
from treadle.trainloop.cli import is_out_of_memory
from treadle.videotokenizer.commands.file_coder import ProgressBar
from treadle.videotokenizer.commands.shared import print_skipped
from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.video import IMAGE_SUFFIXES

log = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FileTask(NamedTuple):
    source: Path
    output: Path


Work = Callable[[FileTask, ProgressBar], set[str]]  # Does a task, and returns the flags that had an effect on it.


def single_task(inputs: Sequence[Path], output: Path) -> FileTask:
    if len(inputs) > 1:
        raise ValueError(f"{len(inputs)} inputs cannot all go to {output}. Name a folder as the output.")
    if output.exists() and inputs[0].exists() and output.samefile(inputs[0]):
        raise ValueError(f"{output} is the input itself. Choose another output.")
    if output.suffix.lower() in IMAGE_SUFFIXES and output.is_file() and output.parent.resolve() == inputs[0].resolve():
        raise ValueError(f"{output} is a frame of the input. Choose another output.")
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
    if left_out := passed_over.keys() - sources.keys():
        log.warning(
            "%d files lie in the output folder and are not read, such as %s.", len(left_out), printable(min(left_out))
        )
    return list(tasks.values())


def run_tasks(ranks: Ranks, tasks: FileTask | list[FileTask], work: Work) -> set[str]:
    """Do this rank's share of the tasks, and print each output. In a batch, a bad file does not stop the others.

    On rank 0 it returns the flags that had an effect on any task.
    """

    def run(task: FileTask, label: str) -> set[str]:
        try:
            effective = work(task, partial(progress_bar, printable(label), show=ranks.is_main))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OSError(f"{task.source} ran out of memory. Lower --chunk-frames, or pass --tile 512.") from error
        print(task.output, flush=True)
        return effective

    if isinstance(tasks, FileTask):
        return run(tasks, tasks.source.name) if ranks.is_main else set()
    share = tasks[ranks.rank :: ranks.world_size]
    effective: set[str] = set()
    failures: dict[str, str] = {}
    full_disk = None
    for number, task in enumerate(share, start=1):
        try:
            effective |= run(task, f"{number}/{len(share)} {task.source.name}")
        except (ValueError, OSError) as error:
            if _is_full_disk(error):  # Every further file would be coded in vain.
                full_disk = f"{printable(error)} Make room, and run the command again."
                break
            log.error("failed: %s", printable(error))
            failures[printable(task.source)] = printable(error)
    # Every rank waits here: one that left with an error would make torchrun stop the others.
    outcomes = ranks.gather((effective, failures, full_disk))
    if not ranks.is_main:
        return effective
    for their_effective, their_failures, their_full_disk in outcomes:
        effective |= their_effective
        failures |= their_failures
        full_disk = full_disk or their_full_disk
    print_skipped(failures)
    if full_disk:
        raise OSError(full_disk)
    if failures:
        raise ValueError(f"{len(failures)} of {len(tasks)} files failed, as named above. The others are done.")
    return effective


def _is_full_disk(error: BaseException | None) -> bool:
    return error is not None and (getattr(error, "errno", None) in _NO_ROOM or _is_full_disk(error.__cause__))
