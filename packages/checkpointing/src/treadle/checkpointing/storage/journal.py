"""Every change to a folder of checkpoints, each safe to kill at any instant. Only the lock's holder calls these.

On a file system a checkpoint is written in a hidden folder and renamed. Where that cannot work (object
storage, or a step that already exists) its files go into the final folder under unused names, and writing the
manifest publishes them. A journal names those files first, so that `tidy` can tell leftovers from the user's own.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Collection, Iterable

from treadle.checkpointing.errors import CheckpointError, DamagedCheckpointError, NewerFormatError
from treadle.checkpointing.format.manifest import MANIFEST, Manifest, is_file_name
from treadle.checkpointing.format.names import JOURNAL, NAME, is_published
from treadle.checkpointing.load.verify import StoredCheckpoint
from treadle.checkpointing.storage.local import LocalStorage, Storage

_ASIDE = re.compile(rf"\.{NAME.pattern}\.partial")
_NEXT_MANIFEST = MANIFEST + ".partial"


def file_names(stem: str, tag: str) -> tuple[str, str]:
    """The names of a part's index and tensor file."""
    return f"{stem}{tag}.json", f"{stem}{tag}.safetensors"


def begin(storage: Storage, name: str, stems: Collection[str]) -> tuple[str, str]:
    """Prepare to write checkpoint `name`. Return the folder to write in, and the tag for its file names."""
    tidy(storage, name)
    old: list[str] = []
    if is_published(storage, name):
        try:
            # A thread pool takes no work once the main thread has ended, and the last write may outlive that.
            stored = StoredCheckpoint(storage, name, parallel=False)
            damaged = bool(stored.problems())
        except DamagedCheckpointError:
            damaged = True
        if damaged:
            set_aside(storage, name, "damaged")
        elif _is_link(storage, name):
            raise CheckpointError("it is a link to a checkpoint elsewhere, which would be replaced. Remove the link.")
        else:
            old = list(stored.manifest.sizes())
    present = storage.sizes(name)
    if present is None and isinstance(storage, LocalStorage):
        storage.make_folder(_aside(name))
        return _aside(name), ""
    tags = itertools.chain([""], (f".v{number}" for number in itertools.count(2)))
    tag = next(t for t in tags if not any(f in (present or ()) for stem in stems for f in file_names(stem, t)))
    storage.make_folder(name)
    _write_journal(storage, name, [*old, _NEXT_MANIFEST, *(file for stem in stems for file in file_names(stem, tag))])
    return name, tag


def publish(storage: Storage, name: str, work: str, manifest: Manifest) -> None:
    """Make the durable files in `work` visible as checkpoint `name`, in one step."""
    data = manifest.to_bytes()
    if not isinstance(storage, LocalStorage):
        storage.put(f"{name}/{MANIFEST}", data)
        return
    in_place = work == name
    storage.write(f"{work}/{_NEXT_MANIFEST if in_place else MANIFEST}", [data])
    storage.flush(work)
    if in_place:
        storage.rename(f"{name}/{_NEXT_MANIFEST}", f"{name}/{MANIFEST}")
    else:
        storage.rename(work, name)


def remove(storage: Storage, name: str, files: Collection[str]) -> None:
    """Unpublish a checkpoint and delete `files`. Anything else that its folder holds stays there."""
    only_ours = set(storage.sizes(name) or ()) <= {MANIFEST, *files}
    if _is_link(storage, name):
        return
    if isinstance(storage, LocalStorage) and only_ours:
        storage.rename(name, _aside(name))
    else:
        _write_journal(storage, name, files)
        storage.remove(f"{name}/{MANIFEST}")
        storage.flush(name)
    tidy(storage, name)


def set_aside(storage: Storage, name: str, reason: str) -> None:
    """Rename a checkpoint to `name.reason`, where loading and pruning no longer see it."""
    taken = set(storage.folders())
    names = itertools.chain([f"{name}.{reason}"], (f"{name}.{reason}-{number}" for number in itertools.count(2)))
    new = next(candidate for candidate in names if candidate not in taken)
    if isinstance(storage, LocalStorage):
        storage.rename(name, new)
        return
    present = storage.sizes(name) or {}
    files = [file for file in present if is_file_name(file)]
    storage.make_folder(new)
    for file in sorted(files, key=lambda file: file == MANIFEST):
        storage.copy(f"{name}/{file}", f"{new}/{file}")
    remove(storage, name, files)


def tidy(storage: Storage, name: str) -> None:
    """Delete what an unfinished write, replacement or removal of checkpoint `name` left behind."""
    if isinstance(storage, LocalStorage) and (storage.root / _aside(name)).exists():
        shutil.rmtree(storage.root / _aside(name))
    present = storage.sizes(name) or {}
    if JOURNAL not in present or _is_link(storage, name):
        return
    live: Collection[str] = ()
    if MANIFEST in present:
        try:
            live = StoredCheckpoint(storage, name).manifest.sizes()
        except (DamagedCheckpointError, NewerFormatError):
            return  # There is no telling which files it needs.
    garbage = {file for file in _read_journal(storage, name) if file in present and file not in live} - {MANIFEST}
    for file in garbage:
        storage.remove(f"{name}/{file}")
    if MANIFEST in present:
        storage.remove(f"{name}/{JOURNAL}")
    elif set(present) - garbage != {JOURNAL}:
        _write_journal(storage, name, [])  # The user's files remain, and must not pass for a damaged checkpoint.
    elif isinstance(storage, LocalStorage):
        storage.rename(name, _aside(name))
        shutil.rmtree(storage.root / _aside(name))
    else:
        storage.remove(f"{name}/{JOURNAL}")


def tidy_all(storage: Storage) -> None:
    """Clear the leftovers of a killed job."""
    for folder in storage.folders():
        if NAME.fullmatch(folder) or _ASIDE.fullmatch(folder):
            # Leftovers that cannot be deleted cost space, which is no reason to stop a run.
            with contextlib.suppress(PermissionError):
                tidy(storage, folder.removeprefix(".").removesuffix(".partial"))


def _is_link(storage: Storage, name: str) -> bool:
    """Whether the user linked the checkpoint in from elsewhere. Its files are then another run's."""
    return isinstance(storage, LocalStorage) and (storage.root / name).is_symlink()


def _aside(name: str) -> str:
    return f".{name}.partial"


def _write_journal(storage: Storage, name: str, files: Iterable[str]) -> None:
    storage.write(f"{name}/{JOURNAL}", [json.dumps(list(files)).encode()])
    storage.flush(name)


def _read_journal(storage: Storage, name: str) -> list[str]:
    try:
        return [file for file in json.loads(storage.read(f"{name}/{JOURNAL}")) if isinstance(file, str)]
    except (ValueError, TypeError):
        return []  # Its writer was killed before it touched any other file.
