"""Reading stores of features: our own (see docs/formats/feature-store.md) and MMAudio's."""

import collections
import csv
import hashlib
import io
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.flowaudio.data.groups import VIDEO_ARRAYS, Group, SkippedInput, StoredClip, digest
from treadle.flowaudio.data.media import MediaFile, without_suffix
from treadle.flowaudio.model_config import ModelConfig
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.wording import counted
from treadle.videotokenizer.video import read_text

FORMAT = "treadle.flowaudio.store"
VERSION = 1
MANIFEST = "store.json"
_FINGERPRINT_CLIPS = 64


def item_shapes(parts: FrozenParts, duration_s: float) -> dict[str, tuple[int, int]]:
    """Return the (tokens, channels) of each array of one clip, by the name that the array is stored under."""
    latents = (parts.codec.latent_count(duration_s), parts.codec.latent_dim)
    return {
        "mean": latents,
        "std": latents,
        "text": (parts.text.length, parts.text.dim),
        "clip": (parts.clip.token_count(duration_s), parts.clip.dim),
        "sync": (parts.sync.token_count(duration_s), parts.sync.dim),
    }


def made_by(parts: FrozenParts, duration_s: float) -> dict[str, str | float]:
    """Return what a store records of the model that it was extracted for."""
    return {**parts.identities(), "duration_s": duration_s}


def by_reason(skipped: Iterable[SkippedInput]) -> dict[str, list[str]]:
    """Return what was skipped as notes for `note_lines`."""
    notes = collections.defaultdict(list)
    for skip in skipped:
        notes[f"skipped ({skip.reason})"].append(skip.detail)
    return notes


class FeatureStore(ABC):
    """A folder of encoded clips. Their arrays stay on disk until they are read."""

    path: Path
    items: list[StoredClip]
    skipped: list[SkippedInput]
    hashes: dict[str, str | None]  # The SHA-256 of each source file, if the store has it.
    key: str  # Changes when the store is extracted again from other clips.
    fingerprint: str  # Like `key`, and stricter for MMAudio's stores, whose key must stay as runs have recorded it.
    normalized = False  # Whether each file was scaled to a common peak.

    @abstractmethod
    def read(self, index: int, name: str, caption: int = 0) -> Tensor:
        """Return one float32 array of a clip: "mean", "std", "text" or, if it has video, "clip" or "sync".

        For "text", `caption` says which of the clip's captions, from 0.
        """

    @abstractmethod
    def check(self, config: ModelConfig, parts: FrozenParts) -> None:
        """Raise unless the features are those that this model's codec and encoders would give."""

    def locate(self, files: Sequence[MediaFile]) -> dict[str, MediaFile]:
        """Find each clip's source among `files`. MMAudio's ids are file names without their extension."""
        found = {without_suffix(file.name): file for file in files} | {file.name: file for file in files}
        if missing := next((item.source for item in self.items if item.source not in found), None):
            raise ValueError(f"{self.path} has a clip of {missing}, which is not in the media folder.")
        return found


def is_store(path: Path) -> bool:
    """Return whether `path` is a store, finished or not, rather than a folder of media."""
    return (path / MANIFEST).is_file() or (path / "mean.memmap").is_file()


def open_store(path: Path) -> FeatureStore:
    """Open a store of either kind."""
    try:
        return _MMAudioStore(path) if (path / "mean.memmap").is_file() else _ShardStore(path)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"The index of the store {path} is damaged ({error!r}). Extract it again.") from None


def read_manifest(path: Path) -> dict[str, Any]:
    """Return a store's `store.json`, if this release can read the store."""
    try:
        manifest = json.loads(read_text(path / MANIFEST))
    except json.JSONDecodeError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path / MANIFEST} does not describe a flowaudio store.")
    if manifest.get("version") != VERSION:
        raise ValueError(f"{path} is a version {manifest.get('version')} store; this release reads {VERSION}. Upgrade.")
    return manifest


def check_made_by(path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Raise unless a store was extracted for the wanted model. `stored` and `wanted` come from `made_by`."""
    if changed := [key for key in wanted if stored.get(key) != wanted[key]]:
        differences = ", ".join(f"{key} {stored.get(key)} (the model has {wanted[key]})" for key in changed)
        raise ValueError(
            f"{path} was extracted with {differences}. "
            "Give the same model settings to extract and train, or extract into a new folder."
        )


class _ShardStore(FeatureStore):
    """A store that `extract` wrote: groups of safetensors shards, with a JSON index for each group."""

    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        if manifest["groups"] is None:
            raise ValueError(f"The extraction of {path} did not finish. If it has stopped, run that command again.")
        self.path, self._made_by = path, manifest["made_by"]
        self.key = self.fingerprint = manifest["key"]
        self.normalized = manifest["cutting"]["normalize"]
        groups = [Group.read(path, number) for number in range(manifest["groups"])]
        # In order of name, so that nothing depends on the order in which the files came into the store.
        self._rows = sorted((row for group in groups for row in group.rows()), key=lambda row: row.clip.source)
        self.items = [row.clip for row in self._rows]
        self.skipped = sorted((skip for group in groups for skip in group.skipped), key=lambda skip: skip.source or "")
        self.hashes = {file.name: file.sha256 for group in groups for file in group.files or ()}

    def read(self, index: int, name: str, caption: int = 0) -> Tensor:
        return self._rows[index].read(name, caption)

    def check(self, config: ModelConfig, parts: FrozenParts) -> None:
        check_made_by(self.path, self._made_by, made_by(parts, config.duration_s))


class _MMAudioStore(FeatureStore):
    """A store that MMAudio wrote: a folder `NAME` of raw float32 arrays, with `NAME.tsv` beside it."""

    def __init__(self, path: Path) -> None:
        self.path, self.skipped, self.hashes = path, [], {}
        meta = json.loads(read_text(path / "meta.json"))
        has_video = "clip_features" in meta
        self._arrays: dict[str, tuple[Path, Sequence[int]]] = {}
        table = path.resolve().with_name(path.resolve().name + ".tsv")
        rows = list(csv.DictReader(io.StringIO(read_text(table)), delimiter="\t"))
        if not rows:
            raise ValueError(f"{table} lists no clips.")
        self.items = [
            StoredClip(row["id"], 0.0, row["label" if "label" in row else "caption"] or "", has_video) for row in rows
        ]
        for name in ("mean", "std", "text", *(VIDEO_ARRAYS if has_video else ())):
            stem = name if name in ("mean", "std") else f"{name}_features"
            file, shape = path / f"{stem}.memmap", meta[stem]["shape"]
            if meta[stem]["dtype"] != "torch.float32" or file.stat().st_size != 4 * math.prod(shape):
                raise ValueError(f"{file} does not hold the float32 array of shape {shape} that meta.json lists.")
            if shape[0] != len(rows):
                raise ValueError(f"{table} has {counted(len(rows), 'row')}, but {file} has {shape[0]}.")
            self._arrays[name] = file, shape[1:]
        self.key = digest([rows, self.read(0, "mean").tolist()])
        sample = hashlib.sha256(self.key.encode())
        for index in range(len(rows) - 1, -1, -math.ceil(len(rows) / _FINGERPRINT_CLIPS)):
            for name in self._arrays:
                sample.update(self.read(index, name).numpy().data)
        self.fingerprint = sample.hexdigest()[:32]

    def read(self, index: int, name: str, caption: int = 0) -> Tensor:
        file, shape = self._arrays[name]
        count = math.prod(shape)
        return torch.from_numpy(np.fromfile(file, "<f4", count, offset=4 * count * index)).view(*shape)

    def check(self, config: ModelConfig, parts: FrozenParts) -> None:
        kinds = (config.codec.kind, config.clip.kind, config.sync.kind, config.text.kind)
        if kinds != ("vae", "clip", "synchformer", "clip"):
            raise ValueError(
                f"{self.path} was extracted by MMAudio, so it needs the published codec and encoders. "
                "Train with a published config, such as small_16k."
            )
        for name, (file, shape) in self._arrays.items():
            if tuple(shape) != (wanted := item_shapes(parts, config.duration_s)[name]):
                raise ValueError(f"{file} has items of shape {tuple(shape)}; this model needs {wanted}.")
