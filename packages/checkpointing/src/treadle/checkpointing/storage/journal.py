"""Changing a checkpoint's folder in place: on object storage, and wherever the folder already exists.

The journal is a file in that folder. It lists the files about to be written or deleted, before any is touched, so that
the leftovers of a kill can be told from the user's own files. A folder with a journal and no manifest is no checkpoint.
"""

import itertools
import json
from collections.abc import Collection, Iterable

from treadle.checkpointing.errors import DamagedCheckpointError, NewerFormatError
from treadle.checkpointing.format.manifest import Manifest
from treadle.checkpointing.format.names import JOURNAL, MANIFEST, NEXT_MANIFEST, file_names
from treadle.checkpointing.storage.base import Storage


def begin(storage: Storage, name: str, stems: Collection[str], replaced: Manifest | None) -> int:
    """List the old files and the new ones in the journal. Return the first revision whose names are all free."""
    present = storage.sizes(name) or {}
    for revision in itertools.count(1):
        new = [file for stem in stems for file in file_names(stem, revision)]
        if present.keys().isdisjoint(new):
            break
    storage.make_folder(name)
    _write(storage, name, [*(replaced.sizes() if replaced else ()), NEXT_MANIFEST, *new])
    return revision


def unpublish(storage: Storage, name: str, files: Collection[str]) -> None:
    """List `files` in the journal, then delete the manifest. That leaves them for `delete_leftovers`."""
    _write(storage, name, files)
    storage.remove(f"{name}/{MANIFEST}")
    storage.flush(name)


def delete_leftovers(storage: Storage, name: str) -> bool:
    """Delete the files that the journal lists and no manifest needs.

    Return whether the journal is all that remains. The caller then removes the folder, in one step with the journal.
    """
    present = storage.sizes(name) or {}
    if JOURNAL not in present:
        return False
    try:
        needed = {MANIFEST, *(storage.read_manifest(name).sizes() if MANIFEST in present else ())}
    except (DamagedCheckpointError, NewerFormatError):
        return False  # There is no telling which files it needs.
    leftovers = {file for file in _read(storage, name) if file in present and file not in needed}
    for file in leftovers:
        storage.remove(f"{name}/{file}")
    if present.keys() - leftovers == {JOURNAL}:
        return True
    if MANIFEST in present:
        storage.remove(f"{name}/{JOURNAL}")
    else:
        _write(storage, name, [])  # The user's files remain, and must not pass for a damaged checkpoint.
    return False


def _write(storage: Storage, name: str, files: Iterable[str]) -> None:
    storage.write(f"{name}/{JOURNAL}", [json.dumps(list(files)).encode()])
    storage.flush(name)


def _read(storage: Storage, name: str) -> list[str]:
    try:
        return [file for file in json.loads(storage.read(f"{name}/{JOURNAL}")) if isinstance(file, str)]
    except (ValueError, TypeError):
        return []  # Its writer was killed before it touched any other file.
