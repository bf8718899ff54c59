"""Model folders: `config.json` beside `model.safetensors`. See docs/formats/model-folder.md."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from treadle.checkpointing.errors import NewerFormatError
from treadle.checkpointing.interop.model_card import CARD_FILE, ModelCard, parse_card
from treadle.checkpointing.storage.atomic import atomic_output, fsync

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "treadle-model"
VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_MOST_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


def save_model_folder(
    folder: str | os.PathLike[str],
    *,
    kind: str,
    config: Mapping[str, Any],
    weights: Mapping[str, "Tensor"],
    card: ModelCard | None = None,
) -> None:
    """Write a finished model as a model folder, which holds `config.json` and `model.safetensors`.

    A new folder appears completely or not at all. In an existing folder, other files are left alone.

    Args:
        folder: The local folder to write.
        kind: A name for the type of model, such as "videotokenizer". The readers refuse a folder of another kind.
        config: The settings needed to build the model, as JSON values. Tuples come back as lists.
        weights: A state dict, on any device. Tied and non-contiguous tensors are fine.
        card: The model card. It is stored in `config.json`, and also written out as `README.md`.

    Raises:
        FileExistsError: The folder has a `config.json` or a `model.safetensors` that another program wrote.
        ValueError: A weight is sparse, sharded, on the meta device, or a tensor subclass such as torchao's.
    """
    from treadle.checkpointing.interop.weights import write_safetensors

    folder = Path(folder).expanduser()
    if (folder / CONFIG).exists() and not is_model_folder(folder):
        raise FileExistsError(f"{folder / CONFIG} belongs to another program. Choose another folder.")
    # Weights with an id and no config were left by a save that was killed.
    if not (folder / CONFIG).exists() and (folder / WEIGHTS).exists() and "id" not in _weights_metadata(folder):
        raise FileExistsError(f"{folder / WEIGHTS} is not part of a model folder. Choose another folder.")
    # Both files carry the id, so that weights from another model are found out.
    pair_id = xxhash.xxh3_64_hexdigest(json.dumps([kind, dict(config)]).encode())
    record = {"format": FORMAT, "version": VERSION, "kind": kind, "id": pair_id, "config": dict(config)}
    if card is not None:
        card = card.for_weights(weights)
        record["card"] = dataclasses.asdict(card)

    text = json.dumps(record, indent=2) + "\n"
    if folder.is_dir():
        # Two files cannot be replaced at once. The weights go first, and carry the config until that has followed.
        replaced = _stored_id(folder)
        carried = {} if replaced in (None, pair_id) else {"replaces": replaced, "config": text}
        with atomic_output(folder / CONFIG) as config_path:
            config_path.write_text(text, encoding="utf-8")
            fsync(config_path)  # A full disk must show before the weights are replaced.
            with atomic_output(folder / WEIGHTS) as weights_path:
                write_safetensors(weights_path, weights, {"id": pair_id, **carried})
        if card is not None:
            card.write_readme(folder)
    else:
        with atomic_output(folder) as temporary:
            temporary.mkdir()
            (temporary / CONFIG).write_text(text, encoding="utf-8")
            write_safetensors(temporary / WEIGHTS, weights, {"id": pair_id})
            if card is not None:
                card.write_readme(temporary)


def is_model_folder(folder: str | os.PathLike[str]) -> bool:
    """Return whether `folder` is a Treadle model folder, of any kind and version. Another tool's folder is not."""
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
    """Return the `config` that `save_model_folder` was given. This reads no weights and does not import torch.

    Args:
        folder: A model folder.
        kind: The kind of model that the folder must hold.

    Raises:
        FileNotFoundError: The folder has no `config.json`.
        ValueError: The folder holds another kind of model, or its `config.json` is damaged or another program's.
        NewerFormatError: A later release wrote the folder.
    """
    return dict(_read_record(Path(folder).expanduser(), kind)["config"])


def read_model_card(folder: str | os.PathLike[str], *, kind: str, default: ModelCard | None = None) -> ModelCard:
    """Return the model card of a model folder, or the card that `ModelCard.write_json` wrote to any other folder.

    The card is read from `config.json` or `card.json`, so edits to `README.md` do not show in it.

    Args:
        folder: A model folder, a run folder or an export.
        kind: The kind of model that a model folder must hold.
        default: The result if the folder has no card. Without it, that is `ModelCard.of_unknown_weights(folder)`.

    Raises:
        ValueError: The card is damaged, or the folder holds another kind of model.
    """
    folder = Path(folder).expanduser()
    if is_model_folder(folder):
        origin, record = folder / CONFIG, _read_record(folder, kind).get("card")
    else:
        origin = folder / CARD_FILE
        try:
            record = json.loads(origin.read_bytes()) if origin.is_file() else None
        except ValueError as error:
            raise ValueError(f"{origin} is not valid JSON: {error}") from None
    return (default or ModelCard.of_unknown_weights(folder)) if record is None else parse_card(record, origin)


def read_model_weights(
    folder: str | os.PathLike[str], *, kind: str, prefix: str | tuple[str, ...] = ""
) -> dict[str, "Tensor"]:
    """Return the state dict of a model folder, on the CPU.

    Args:
        folder: A model folder.
        kind: The kind of model that the folder must hold.
        prefix: Read only the weights whose keys start with this text. A tuple gives several prefixes. The returned
            keys keep their prefix.

    Raises:
        ValueError: The folder holds another kind of model, or its config and weights come from different models.
    """
    from treadle.checkpointing.interop.weights import read_weights

    folder = Path(folder).expanduser()
    pair_id = _read_record(folder, kind).get("id")
    weights = read_weights(folder / WEIGHTS, prefix=prefix)
    if pair_id and weights.metadata.get("id", pair_id) != pair_id:
        raise ValueError(f"{folder}: {CONFIG} and {WEIGHTS} come from different models. Save the model again.")
    return weights.tensors


def _stored_id(folder: Path) -> str | None:
    try:
        pair_id = json.loads((folder / CONFIG).read_bytes()).get("id")
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    return pair_id if isinstance(pair_id, str) else None


def _weights_metadata(folder: Path) -> dict[str, str]:
    """Return the metadata of the weights, or nothing if they are missing or damaged. This does not import torch."""
    try:
        with (folder / WEIGHTS).open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return dict(json.loads(file.read(size))["__metadata__"]) if size <= _MOST_HEADER_BYTES else {}
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return {}


def _read_record(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {CONFIG}.")
    try:
        record = json.loads(path.read_bytes())
        carried = _weights_metadata(folder)
        if "replaces" in carried and carried["replaces"] == _stored_id(folder):  # A save was cut between the two files.
            record = json.loads(str(carried.get("config")))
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
