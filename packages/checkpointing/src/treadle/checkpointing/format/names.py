"""Which checkpoints a folder holds. Nothing here writes, locks or imports torch."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from treadle.checkpointing.format.manifest import MANIFEST
from treadle.checkpointing.storage.local import LocalStorage, Location, Storage, open_storage

CHECKPOINT = "step"
SNAPSHOT = "snapshot"
# Lists files that are being written or removed in place. With no manifest beside it, the folder is not a checkpoint.
JOURNAL = ".unpublished"
NAME = re.compile(r"(step|snapshot)_([0-9]{9}|[1-9][0-9]{9,})")


def list_steps(
    folder: Location, *, snapshots: bool = False, storage_options: Mapping[str, Any] | None = None
) -> list[int]:
    """The steps of the published checkpoints (or snapshots) in `folder`, ascending. They are not verified."""
    return published_steps(open_storage(folder, storage_options), SNAPSHOT if snapshots else CHECKPOINT)


def folder_name(kind: str, step: int) -> str:
    return f"{kind}_{step:09d}"


def named_steps(storage: Storage, kind: str) -> list[int]:
    matches = (NAME.fullmatch(name) for name in storage.folders())
    return sorted(int(match[2]) for match in matches if match and match[1] == kind)


def published_steps(storage: Storage, kind: str) -> list[int]:
    # A live writer may publish a step and prune the one before while this looks at each in turn.
    steps = named_steps(storage, kind)
    while True:
        published = [step for step in steps if is_published(storage, folder_name(kind, step))]
        if published == steps:
            return published
        before, steps = steps, named_steps(storage, kind)
        if before == steps:
            return published or [step for step in steps if is_published(storage, folder_name(kind, step))]


def is_published(storage: Storage, name: str) -> bool:
    """A folder that has lost its manifest still counts: it is a damaged checkpoint, not an absent one."""
    files = storage.sizes(name)
    return files is not None and (MANIFEST in files or JOURNAL not in files)


def open_location(location: Location, options: Mapping[str, Any] | None) -> tuple[Storage, str | None]:
    """Open a folder of checkpoints, or one checkpoint: then give its parent and its name."""
    storage = open_storage(location, options)
    parent, _, name = storage.locate().rpartition("/")
    if isinstance(storage, LocalStorage) and storage.root.is_file():
        raise NotADirectoryError(f"{os.fspath(location)} is a file, not a checkpoint or a folder of checkpoints.")
    if NAME.fullmatch(name) or (MANIFEST in (storage.sizes("") or ()) and not named_steps(storage, CHECKPOINT)):
        return open_storage(parent or "/", options), name
    return storage, None
