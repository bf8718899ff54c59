"""A set's `manifest.json`: the model and settings that made it, its statistics, and where each clip is."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.checkpointing import NewerFormatError, atomic_output
from treadle.videotokenizer.loading.model_folder import read_json
from treadle.videotokenizer.sets import shards
from treadle.videotokenizer.tokens.tensor_files import metadata_or_none

FORMAT = "treadle-token-set"
VERSION = 1
MANIFEST = "manifest.json"


def is_set(folder: Path) -> bool:
    """Tell whether a folder has the manifest of a set, of any version, or else a set's shards."""
    with suppress(OSError), (folder / MANIFEST).open("rb") as file:
        if f'"{FORMAT}"'.encode() in file.read(256):
            return True
    return any((metadata_or_none(path) or {}).get("format") == shards.FORMAT for path in shards.shard_files(folder)[:1])


def earlier_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest, or nothing if it is lost or damaged: the shards are enough to write it again."""
    try:
        return read_manifest(folder)
    except NewerFormatError:
        raise
    except (FileNotFoundError, ValueError):
        return {}


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    record = read_json(path)
    version = record.get("version")
    if record.get("format") != FORMAT or not isinstance(version, int):
        raise ValueError(f"{path} is not the manifest of a set of tokens.")
    if version > VERSION:
        raise NewerFormatError(
            f"{folder} is a set of version {version}; this release reads up to {VERSION}. "
            "Upgrade treadle-videotokenizer."
        )
    return record


def write_manifest(folder: Path, record: Mapping[str, Any]) -> None:
    with atomic_output(folder / MANIFEST) as temporary, temporary.open("w", encoding="ascii") as file:
        json.dump({"format": FORMAT, "version": VERSION, **record}, file)
