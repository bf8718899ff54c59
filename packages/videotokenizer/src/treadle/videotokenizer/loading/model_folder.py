"""Treadle's own folders: model folders and training runs."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpointing import read_model_config, read_model_weights, read_run_weights, save_model_folder
from treadle.trainloop.config import from_mapping, read_config
from treadle.videotokenizer.loading.stored import Stored, part_held, prefixes
from treadle.videotokenizer.networks.cosmos.architecture import Architecture, LatentStats

KIND = "videotokenizer"


def write(
    folder: str | os.PathLike[str], config: Architecture, weights: Mapping[str, Tensor], stats: LatentStats | None
) -> None:
    record = {"architecture": asdict(config), "latent_stats": None if stats is None else asdict(stats)}
    save_model_folder(folder, kind=KIND, config=record, weights=weights)


def read(folder: Path, part: str | None) -> Stored:
    record = read_model_config(folder, kind=KIND)
    config = parse_architecture(record.get("architecture"), folder / "config.json")
    weights = read_model_weights(folder, kind=KIND, prefix=prefixes(part) if part else "")
    stats = _parse_stats(record.get("latent_stats"), folder / "config.json")
    return Stored(weights, config, part=part_held(weights), latent_stats=stats)


def read_run(run: Path, source: Path, part: str | None, *, ema: bool) -> Stored:
    """Read the weights that `source` names in the run folder `run`, with the run's architecture and statistics."""
    if (weights := read_run_weights(source, ema=ema)) is None:
        return read(run / "model", part)
    config = parse_architecture(read_config(run / "config.yaml").get("model"), run / "config.yaml")
    stats_file = run / "latent_stats.json"
    stats = None
    if stats_file.is_file():
        stats = _parse_stats(read_json(stats_file), stats_file)
    # A run also holds the weights of its discriminator.
    return Stored({k: v for k, v in weights.items() if k.startswith(prefixes(part))}, config, latent_stats=stats)


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return record


def parse_architecture(values: object, origin: Path) -> Architecture:
    if not isinstance(values, Mapping):
        raise ValueError(f"{origin} does not describe a tokenizer's architecture.")
    try:
        return from_mapping(Architecture, values)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def _parse_stats(values: Any, origin: Path) -> LatentStats | None:
    try:
        return None if values is None else LatentStats(values["mean"], values["std"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f'{origin}: latent statistics need lists of numbers as "mean" and "std".') from None
