"""Model folders: `config.json` beside `model.safetensors`. See docs/formats/model-folder.md."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from treadle.checkpointing.errors import NewerFormatError
from treadle.checkpointing.storage.atomic import atomic_output, fsync

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "treadle-model"
VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def save_model_folder(
    folder: str | os.PathLike[str], *, kind: str, config: Mapping[str, Any], weights: Mapping[str, "Tensor"]
) -> None:
    """Write a model folder. A new folder appears whole; in an existing one, other files are left alone.

    Args:
        folder: Where to write.
        kind: Which model this is, such as "videotokenizer". Readers name the kind that they expect.
        config: JSON values. Tuples come back as lists.
        weights: A state dict, on any device. Tied and non-contiguous tensors are fine.
    """
    from treadle.checkpointing.interop.weights import write_safetensors

    folder = Path(folder).expanduser()
    if (folder / CONFIG).exists() and not is_model_folder(folder):
        raise FileExistsError(f"{folder / CONFIG} belongs to another program. Choose another folder.")
    if not (folder / CONFIG).exists() and (folder / WEIGHTS).exists() and not _has_id(folder / WEIGHTS):
        raise FileExistsError(f"{folder / WEIGHTS} is not part of a model folder. Choose another folder.")
    # Both files carry the id, so a writer killed between replacing one and the other is found out.
    pair_id = xxhash.xxh3_64_hexdigest(json.dumps([kind, dict(config)]).encode())
    record = {"format": FORMAT, "version": VERSION, "kind": kind, "id": pair_id, "config": dict(config)}

    text = json.dumps(record, indent=2) + "\n"
    if folder.is_dir():
        with atomic_output(folder / CONFIG) as config_path:
            config_path.write_text(text, encoding="utf-8")
            fsync(config_path)  # A full disk must show before the weights are replaced.
            with atomic_output(folder / WEIGHTS) as weights_path:
                write_safetensors(weights_path, weights, {"id": pair_id})
    else:
        with atomic_output(folder) as temporary:
            temporary.mkdir()
            (temporary / CONFIG).write_text(text, encoding="utf-8")
            write_safetensors(temporary / WEIGHTS, weights, {"id": pair_id})


def is_model_folder(folder: str | os.PathLike[str]) -> bool:
    """Return whether `folder` has a `config.json` of this format, of any kind and version, and not another tool's."""
    path = Path(folder).expanduser() / CONFIG
    if not path.is_file():
        return False
    data = path.read_bytes()
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return f'"{FORMAT}"'.encode() in data  # Ours with a typing error, which `read_model_config` will point at.
    return isinstance(record, dict) and record.get("format") == FORMAT


def read_model_config(folder: str | os.PathLike[str], *, kind: str) -> dict[str, Any]:
    """Return the config that `save_model_folder` was given. This reads no weights and does not import torch."""
    return dict(_read_record(Path(folder).expanduser(), kind)["config"])


def read_model_weights(
    folder: str | os.PathLike[str], *, kind: str, prefix: str | tuple[str, ...] = ""
) -> dict[str, "Tensor"]:
    """Read only the weights whose keys start with `prefix` (or with one of several). Keys keep their prefix."""
    from treadle.checkpointing.interop.weights import read_weights

    folder = Path(folder).expanduser()
    pair_id = _read_record(folder, kind).get("id")
    weights = read_weights(folder / WEIGHTS, prefix=prefix)
    if pair_id and weights.metadata.get("id", pair_id) != pair_id:
        raise ValueError(f"{folder}: {CONFIG} and {WEIGHTS} come from different models. Save the model again.")
    return weights.tensors


def _has_id(path: Path) -> bool:
    """Return whether these weights were left by a `save_model_folder` that was killed before it wrote the config."""
    from treadle.checkpointing.interop.weights import read_weights

    try:
        return "id" in read_weights(path, meta=True).metadata
    except ValueError:
        return False


def _read_record(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {CONFIG}.")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f'{path} is not a Treadle model config: it lacks "format": "{FORMAT}".')
    version = record.get("version")
    if isinstance(version, int) and version > VERSION:
        raise NewerFormatError(
            f"{path} has model folder format version {version}; this release reads up to {VERSION}. "
            "Upgrade treadle-checkpointing."
        )
    if version != VERSION or not isinstance(record.get("config"), dict):
        raise ValueError(f'{path} needs "version": {VERSION} and a "config" object.')
    if record.get("kind") != kind:
        raise ValueError(f"{folder} holds a {record.get('kind')!r} model, not a {kind!r} model.")
    return record
