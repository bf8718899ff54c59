"""A store's group: the shards of a few media files, and their index. See docs/formats/feature-store.md."""

import collections
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.checkpointing import atomic_output
from treadle.videotokenizer.video import read_text

SHARD_BYTES = 64 << 20
VIDEO_ARRAYS = ("clip", "sync")
MORE_TEXT = "more_text"  # The array of the captions after a clip's first.
_CLIP_KEYS = ("source", "start_s", "caption", "has_video")


@dataclass(frozen=True, slots=True)
class StoredClip:
    """What a store says about one clip, apart from its arrays."""

    source: str  # The file that it was cut from, relative to the media folder.
    start_s: float  # Where in that file it starts.
    caption: str
    has_video: bool
    more_captions: tuple[str, ...] = ()


@dataclass(frozen=True)
class SkippedInput:
    """A file or a clip that is left out of a store. `detail` names the file; version 0.1.0 stored no `source`."""

    reason: str
    detail: str
    source: str | None = None


class SourceFile(NamedTuple):
    """All that a file's clips depend on, but for the settings. `sha256` is None if the file could not be opened."""

    name: str
    caption: str
    sha256: str | None
    more_captions: tuple[str, ...] = ()


EncodedClip = tuple[StoredClip, dict[str, Tensor]]  # A clip, and its arrays by name.


def digest(value: object) -> str:
    """Return a short hash of data that JSON can hold. Stored keys and the names of cache folders are made with it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def files_key(settings: Mapping[str, Any], files: Iterable[SourceFile]) -> str:
    """Return the key of a group of these files. `settings` is the store's manifest while it is unfinished."""
    return digest([settings, [(file.name, file.caption, file.sha256, *file.more_captions) for file in files]])


def write_json(path: Path, value: object) -> None:
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


@dataclass
class Group:
    """A group's index. It is written after the shards, so a group that has one is whole."""

    store: Path
    number: int
    key: str = ""
    shards: list[list[StoredClip]] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)
    files: list[SourceFile] | None = None  # Version 0.1.0 did not list them.

    @classmethod
    def read(cls, store: Path, number: int) -> "Group":
        index = json.loads(read_text(cls(store, number).index_file))
        files = [
            SourceFile(file["name"], file["caption"], file["sha256"], tuple(file["more_captions"]))
            for file in index.get("files", ())
        ]
        more_captions = {file.name: file.more_captions for file in files}

        def clip(row: Mapping[str, Any]) -> StoredClip:
            fields = {key: row[key] for key in _CLIP_KEYS}
            return StoredClip(**fields, more_captions=more_captions.get(row["source"], ()))

        shards = [[clip(row) for row in rows] for rows in index["shards"]]
        skipped = [SkippedInput(skip["reason"], skip["detail"], skip.get("source")) for skip in index["skipped"]]
        return cls(store, number, index["key"], shards, skipped, files if "files" in index else None)

    def write(self) -> None:
        index = {
            "key": self.key,
            "shards": [[{key: getattr(clip, key) for key in _CLIP_KEYS} for clip in clips] for clips in self.shards],
            "skipped": [dataclasses.asdict(skip) for skip in self.skipped],
            "files": [file._asdict() for file in self.files or ()],
        }
        write_json(self.index_file, index)

    def delete(self) -> None:
        self.index_file.unlink(missing_ok=True)
        self.delete_shards(0)

    def delete_shards(self, first: int) -> None:
        """Delete the shards from `first` on. The last goes first, so that a kill leaves no gap in their numbers."""
        stop = first
        while self.shard_file(stop).exists():
            stop += 1
        for shard in reversed(range(first, stop)):
            self.shard_file(shard).unlink()

    @property
    def index_file(self) -> Path:
        return self.store / f"group_{self.number:06d}.json"

    def shard_file(self, shard: int) -> Path:
        return self.store / f"group_{self.number:06d}_{shard:04d}.safetensors"

    def rows(self) -> Iterator["Row"]:
        for shard, clips in enumerate(self.shards):
            videos, more_texts = 0, dict[str, int]()
            for row, clip in enumerate(clips):
                more = tuple(more_texts.setdefault(caption, len(more_texts)) for caption in clip.more_captions)
                yield Row(clip, self, shard, row, videos, more)
                videos += clip.has_video


class Row(NamedTuple):
    """A clip, and where its arrays are in a shard."""

    clip: StoredClip
    group: Group
    shard: int
    row: int
    video_row: int
    more_text_rows: tuple[int, ...]

    def read(self, name: str, caption: int = 0) -> Tensor:
        """Return one of the clip's arrays. For "text", `caption` says which of its captions, from 0."""
        row = self.video_row if name in VIDEO_ARRAYS else self.row
        if name == "text" and caption:
            name, row = MORE_TEXT, self.more_text_rows[caption - 1]
        path = self.group.shard_file(self.shard)
        try:
            array: Tensor = _map_shard(path, self.group.index_file, self.group.key).get_slice(name)[row]
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it and extract again.") from None
        return array.clone()


@functools.lru_cache(maxsize=128)
def _map_shard(path: Path, index_file: Path, key: str) -> Any:
    """Memory-map a shard, keeping the latest open, if it still belongs to the group that has this `key`."""
    with path.open("rb") as file:
        is_utf8 = str(path) == str(path).encode(errors="replace").decode()  # safetensors takes no other name.
        shard = safe_open(path if is_utf8 else f"/dev/fd/{file.fileno()}", framework="pt")
    if key.encode() not in index_file.read_bytes():
        raise ValueError(f"{path.parent} was extracted again while this job was reading it. Start the job again.")
    return shard


class GroupWriter:
    """Writes the shards of one group, and then its index. It holds at most one shard in memory."""

    def __init__(self, store: Path, number: int) -> None:
        self._group = Group(store, number)
        self._group.delete()
        self._clips: list[EncodedClip] = []
        self._bytes = 0

    def add(self, results: Iterable[EncodedClip | SkippedInput]) -> None:
        for result in results:
            if isinstance(result, SkippedInput):
                self._group.skipped.append(result)
                continue
            self._clips.append(result)
            self._bytes += sum(array.nbytes for array in result[1].values())
            if self._bytes >= SHARD_BYTES:
                self._write_shard()

    def finish(self, settings: Mapping[str, Any], files: Sequence[SourceFile]) -> None:
        """Make a group of `files`. What was added of a further file, which was cut short, is left out."""
        group, names = self._group, {file.name for file in files}
        try:
            self._clips = [encoded for encoded in self._clips if encoded[0].source in names]
            if self._clips:
                self._write_shard()
            shards = ([clip for clip in clips if clip.source in names] for clips in group.shards)
            group.shards = [clips for clips in shards if clips]
            group.delete_shards(len(group.shards))
            group.skipped = [skip for skip in group.skipped if skip.source in names]
            group.key, group.files = files_key(settings, files), list(files)
            if files:
                group.write()
        except OSError:
            group.delete()
            raise

    def _write_shard(self) -> None:
        columns, more_texts = collections.defaultdict(list), dict[str, Tensor]()
        for clip, arrays in self._clips:
            more_texts |= zip(clip.more_captions, arrays.get(MORE_TEXT, ()), strict=True)
            for name in arrays.keys() - {MORE_TEXT}:
                columns[name].append(arrays[name])
        if more_texts:
            columns[MORE_TEXT] = list(more_texts.values())
        tensors = {name: torch.stack(column) for name, column in columns.items()}
        with atomic_output(self._group.shard_file(len(self._group.shards))) as temporary:
            safetensors.torch.save_file(tensors, temporary)
        # In one statement, so that a signal finds the clips either waiting or written.
        self._group.shards, self._clips = [*self._group.shards, [clip for clip, _ in self._clips]], []
        self._bytes = 0
