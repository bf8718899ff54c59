"""Writing a store of features for a list of media files.

Files are taken in fixed groups, whatever the number of ranks. A group's index is written after its shards and holds
a digest of all that went into them, so a second run redoes only the groups that are missing or out of date.
"""

import collections
import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.callbacks import progress_bar
from treadle.checkpointing import atomic_output
from treadle.flowaudio.data import store as stores
from treadle.flowaudio.data.encoding import EncodedClip, ExtractSettings, SkippedInput, encode_file
from treadle.flowaudio.data.media import MediaFile, MediaListing
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.trainloop import Ranks

GROUP_FILES = 32
SHARD_BYTES = 64 << 20
_NAMES_SHOWN = 10


def extract(
    media: MediaListing, path: Path, parts: FrozenParts, settings: ExtractSettings, ranks: Ranks, frame_batch: int
) -> str:
    """Bring the store at `path` up to date. Every rank must call it, and gets a line that counts the clips."""
    cutting = {"duration_s": settings.duration_s, "normalize": settings.normalize, "max_clips": settings.max_clips}
    manifest: dict[str, Any] = {
        "format": stores.FORMAT,
        "version": stores.VERSION,
        "made_by": stores.made_by(parts, settings.duration_s),
        "cutting": cutting,
        "groups": None,
    }
    _check_output(path, manifest)
    ranks.barrier()
    if ranks.is_main:
        _report(media.notes)
        if not (path / stores.MANIFEST).exists():
            _write_json(path / stores.MANIFEST, manifest)
    ranks.barrier()

    groups = [media.files[start : start + GROUP_FILES] for start in range(0, len(media.files), GROUP_FILES)]
    with progress_bar("Extracting", len(media.files), show=ranks.is_main) as advance:
        # In rounds, so that no rank waits for the others longer than one group takes.
        for first in range(0, len(groups), ranks.world_size):
            group = first + ranks.rank
            files = groups[group] if group < len(groups) else []
            key = stores.digest([manifest, [(file.name, file.caption, _file_hash(file)) for file in files]])
            if files and not _is_done(path, group, key):
                _write_json(path / stores.MANIFEST, manifest)  # The store is now unfinished.
                writer = _GroupWriter(path, group)
                for file in files:
                    writer.add(encode_file(file, parts, settings, frame_batch))
                    advance(1)
                writer.finish(key)
            else:
                advance(len(files))
            advance(sum(ranks.gather(len(files))) - len(files))

    summary = _finish_store(path, manifest, len(groups), len(media.files), is_main=ranks.is_main)
    ranks.barrier()
    return summary


def _finish_store(path: Path, manifest: Mapping[str, Any], groups: int, files: int, *, is_main: bool) -> str:
    """Count the clips of all groups, and return the counts as a line. The main rank marks the store as finished."""
    has_video, skipped, keys = [], collections.defaultdict(list), []
    for group in range(groups):
        index = _read_index(path, group)
        keys.append(index["key"])
        has_video += [item["has_video"] for shard in index["shards"] for item in shard]
        for skip in index["skipped"]:
            skipped[f"skipped ({skip['reason']})"].append(skip["detail"])
    if is_main:
        _report(skipped)
    if not has_video:
        raise ValueError(f"None of the {files} files gave a clip: each was silent or could not be read.")
    if is_main:
        _remove_leftovers(path, groups)
        _write_json(path / stores.MANIFEST, {**manifest, "groups": groups, "key": stores.digest(keys)})
    return f"{len(has_video)} clips ({sum(has_video)} with video), {sum(map(len, skipped.values()))} skipped"


def _report(notes: Mapping[str, Sequence[str]]) -> None:
    """Count the cases of each note on stderr, and name the first few."""
    for note, names in notes.items():
        more = f"; and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        print(f"{len(names)} {note}: {'; '.join(names[:_NAMES_SHOWN])}{more}", file=sys.stderr)


class _GroupWriter:
    """Writes the shards of one group of files, and then its index. It holds at most one shard in memory."""

    def __init__(self, path: Path, group: int) -> None:
        self._path, self._group = path, group
        self._shards: list[list[dict[str, Any]]] = []
        self._skipped: list[dict[str, str]] = []
        self._items: list[dict[str, Any]] = []
        self._arrays: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._bytes = 0
        stores.group_index(path, group).unlink(missing_ok=True)
        for old in path.glob(f"{stores.group_index(path, group).stem}_*.safetensors"):
            old.unlink()

    def add(self, results: Iterable[EncodedClip | SkippedInput]) -> None:
        for result in results:
            if isinstance(result, SkippedInput):
                self._skipped.append({"reason": result.reason, "detail": result.detail})
                continue
            self._items.append(dict(zip(stores.CLIP_KEYS, dataclasses.astuple(result[0]), strict=True)))
            for name, array in result[1].items():
                self._arrays[name].append(array)
                self._bytes += array.nbytes
            if self._bytes >= SHARD_BYTES:
                self._write_shard()

    def finish(self, key: str) -> None:
        if self._items:
            self._write_shard()
        index = {"key": key, "shards": self._shards, "skipped": self._skipped}
        _write_json(stores.group_index(self._path, self._group), index)

    def _write_shard(self) -> None:
        tensors = {name: torch.stack(self._arrays.pop(name)) for name in list(self._arrays)}
        with atomic_output(stores.shard_file(self._path, self._group, len(self._shards))) as temporary:
            temporary.write_bytes(safetensors.torch.save(tensors))
        self._shards.append(self._items)
        self._items, self._bytes = [], 0


def _check_output(path: Path, manifest: Mapping[str, Any]) -> None:
    if (path / stores.MANIFEST).is_file():
        stores.check_made_by(path, stores.read_manifest(path)["made_by"], manifest["made_by"])
    elif path.is_file() or (path.is_dir() and any(not each.name.startswith(".") for each in path.iterdir())):
        raise FileExistsError(f"{path} is in use and is not a store that extract wrote. Choose a new folder.")


def _file_hash(file: MediaFile) -> str | None:
    try:
        with file.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None  # Reading it again will fail too, and name it as skipped.


def _read_index(path: Path, group: int) -> Any:
    return json.loads(stores.group_index(path, group).read_bytes())


def _is_done(path: Path, group: int, key: str) -> bool:
    try:
        index = _read_index(path, group)
    except (FileNotFoundError, ValueError):
        return False
    shards = (stores.shard_file(path, group, number) for number in range(len(index["shards"])))
    return index["key"] == key and all(shard.is_file() for shard in shards)


def _remove_leftovers(path: Path, groups: int) -> None:
    """Delete what a killed run was writing, and the groups of files that are no longer there."""
    for file in [*path.glob(".group_*.partial.*"), *path.glob(".store.*.partial.json")]:
        file.unlink()
    for file in path.glob("group_" + 6 * "[0-9]" + "*"):
        if int(file.name[6:12]) >= groups:
            file.unlink()


def _write_json(path: Path, value: object) -> None:
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
