"""Treadle's own folders: model folders and training runs."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpointing import read_model_config, read_model_weights, read_run_weights, save_model_folder
from treadle.trainloop.config import from_mapping, read_config
from treadle.videotokenizer.loading.weights import FoundWeights, network_class, only_half
from treadle.videotokenizer.networks.config import LatentStats, NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.interface import Half
from treadle.videotokenizer.presets import from_settings

KIND = "videotokenizer"
MODEL_FOLDER_FILES = CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def write(
    folder: str | os.PathLike[str], config: NetworkConfig, weights: Mapping[str, Tensor], stats: LatentStats | None
) -> None:
    record = {"architecture": vars(config), "latent_stats": stats and {"mean": stats.mean, "std": stats.std}}
    save_model_folder(folder, kind=KIND, config=record, weights=weights)


def read(folder: Path, half: Half | None) -> FoundWeights:
    record = read_model_config(folder, kind=KIND)
    config = parse_architecture(record.get("architecture"), folder / CONFIG_FILE)
    weights = read_model_weights(folder, kind=KIND, prefix=network_class(config).key_prefixes(half) if half else "")
    stats = _parse_stats(record.get("latent_stats"), folder / CONFIG_FILE)
    return FoundWeights(weights, config, half=only_half(weights), latent_stats=stats)


def read_run(run: Path, source: Path, half: Half | None, *, ema: bool) -> FoundWeights:
    """Read the weights that `source` names in the run folder `run`, with the run's architecture and statistics."""
    if (weights := read_run_weights(source, ema=ema)) is None:
        return read(run / "model", half)
    settings, stats_file = read_config(run / "config.yaml"), run / "latent_stats.json"
    config = from_settings(settings.get("preset"), parse_architecture(settings.get("model"), run / "config.yaml"))
    stats = _parse_stats(read_json(stats_file), stats_file) if stats_file.is_file() else None
    prefixes = network_class(config).key_prefixes(half)  # A run also holds the weights of its discriminator.
    return FoundWeights({k: v for k, v in weights.items() if k.startswith(prefixes)}, config, latent_stats=stats)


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
