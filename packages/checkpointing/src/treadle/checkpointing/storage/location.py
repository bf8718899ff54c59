"""From the path or URL that a user gives to its `Storage`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpointing.format.names import CHECKPOINT, CHECKPOINTS_FOLDER, FOLDER_NAME, MANIFEST, SNAPSHOT
from treadle.checkpointing.storage.base import Storage
from treadle.checkpointing.storage.local import LocalStorage
from treadle.checkpointing.storage.remote import RemoteStorage

Location = str | os.PathLike[str]


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    """Return the storage for a folder of checkpoints. This reads and writes nothing."""
    text = os.fspath(location).removeprefix("file://")
    if "://" in text:
        return RemoteStorage(text, options or {})
    if text.startswith(("s3:/", "gs:/")):
        raise ValueError(f"{text} has lost a slash. Give a URL as a str, not a Path.")
    return LocalStorage(Path(text).expanduser().absolute())


def open_location(location: Location, options: Mapping[str, Any] | None = None) -> tuple[Storage, str | None]:
    """Return the storage of a folder of checkpoints and None, or for one checkpoint its parent's and its name.

    A run's folder stands for the `checkpoints` in it.
    """
    storage = open_storage(location, options)
    if storage.root_kind() == "file":
        raise NotADirectoryError(f"{os.fspath(location)} is a file, not a checkpoint or a folder of checkpoints.")
    parent, _, name = storage.locate().rpartition("/")
    if FOLDER_NAME.fullmatch(name):
        return open_storage(parent or "/", options), name
    inside = storage.sizes("") or ()
    if MANIFEST in inside and not storage.named_steps(CHECKPOINT):
        return open_storage(parent or "/", options), name
    if CHECKPOINTS_FOLDER in inside and not _has_steps(storage):
        return open_storage(storage.locate(CHECKPOINTS_FOLDER), options), None
    return storage, None


def _has_steps(storage: Storage) -> bool:
    return bool(storage.named_steps(CHECKPOINT) or storage.named_steps(SNAPSHOT))


def list_steps(
    folder: Location, *, snapshots: bool = False, storage_options: Mapping[str, Any] | None = None
) -> list[int]:
    """Return the steps of the completely written checkpoints in `folder`, in ascending order.

    This takes no lock, and does not verify the files.

    Args:
        folder: A folder of checkpoints, or a run folder that contains `checkpoints`, as a path or a URL.
        snapshots: List the snapshots instead of the checkpoints.
        storage_options: Keyword arguments for the fsspec file system of a URL.
    """
    storage, kind = open_storage(folder, storage_options), SNAPSHOT if snapshots else CHECKPOINT
    if (steps := storage.published_steps(kind)) or _has_steps(storage):
        return steps
    inner = open_storage(storage.locate(CHECKPOINTS_FOLDER), storage_options)
    return inner.published_steps(kind) if inner.root_kind() == "folder" else []
