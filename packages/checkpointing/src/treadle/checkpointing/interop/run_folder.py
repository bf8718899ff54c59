"""Finding the weights in the folder that a `train` command leaves. See docs/formats/run-folder.md."""

import os
from pathlib import Path

from torch import Tensor

from treadle.checkpointing.format.names import CHECKPOINT, CHECKPOINTS_FOLDER
from treadle.checkpointing.interop.model_folder import is_model_folder
from treadle.checkpointing.load.partial import read_checkpoint
from treadle.checkpointing.storage.location import open_storage

CONFIG_FILE = "config.yaml"
MODEL_FOLDER = "model"


def find_run(path: str | os.PathLike[str]) -> Path | None:
    """Return the run folder that `path` belongs to, or None if there is none.

    A run folder is what a `train` command writes, and is recognised by its `config.yaml`.

    Args:
        path: A run folder, its `checkpoints` folder, one checkpoint in that, or a symbolic link to any of them.
    """
    folder = Path(path).expanduser()
    if is_model_folder(folder):
        return None
    if (folder / CONFIG_FILE).is_file():
        return folder
    # The path as it was given comes first, since a run's `checkpoints` may itself be a link to another disk.
    for place in (folder.absolute(), folder.resolve()):
        for run in place.parents[:2]:
            if (run / CONFIG_FILE).is_file() and place.is_relative_to(run / CHECKPOINTS_FOLDER):
                return run
    return None


def read_run_weights(path: str | os.PathLike[str], *, ema: bool = True) -> dict[str, Tensor] | None:
    """Read the model's state dict from a checkpoint of a run folder.

    Args:
        path: One checkpoint of a run. For a run folder or its `checkpoints`, the newest undamaged one is read.
        ema: Return the averaged weights in place of the trained ones, where the checkpoint has an average.

    Returns:
        A state dict on the CPU, or None if the checkpoints were deleted and only the run's `model` folder is left.
        Read that folder with `read_model_weights`.

    Raises:
        FileNotFoundError: `path` is not part of a run folder, or the run has no checkpoint yet. With `ema=False`,
            deleted checkpoints raise this too, because the `model` folder holds only the averaged weights.
    """
    if (run := find_run(path)) is None:
        raise FileNotFoundError(f"{path} is not a run folder, or a checkpoint in one.")
    source, checkpoints = Path(path).expanduser(), run / CHECKPOINTS_FOLDER
    if source == run or source.resolve() == checkpoints.resolve():
        source = checkpoints
        if not open_storage(checkpoints).published_steps(CHECKPOINT, newest=1):
            if not is_model_folder(run / MODEL_FOLDER):
                raise FileNotFoundError(f"{run} is a run with no checkpoint yet.")
            if not ema:
                raise FileNotFoundError(f"{run} has no checkpoint left, and so only its averaged weights.")
            return None
    state = read_checkpoint(source, entries=["model"], optional=["ema"] if ema else []).state
    return {**state["model"], **state.get("ema", {}).get("weights", {})}
