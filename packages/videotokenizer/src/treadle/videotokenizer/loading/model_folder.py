"""Treadle's own folders: model folders and training runs."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from treadle.checkpointing import (
    Checkpoint,
    ModelCard,
    list_steps,
    read_checkpoint,
    read_model_card,
    read_model_config,
    read_model_weights,
    read_run_weights,
    save_model_folder,
)
from treadle.trainloop.config import from_mapping, read_config
from treadle.videotokenizer.loading.cards import described
from treadle.videotokenizer.loading.weights import FoundWeights, StoredCustomConfig, is_custom, network_class, only_half
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.interface import Half
from treadle.videotokenizer.networks.latent_stats import LatentStats, StatsByFrame, from_rows
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.presets import from_settings

Config = TypeVar("Config", bound=NetworkConfig)

KIND = "videotokenizer"
MODEL_FOLDER_FILES = CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# A stored architecture names its network under this key, unless that is Cosmos.
_NETWORK, _WAN, _CUSTOM = "network", "wan", "custom"
_DESCRIPTION = "description"  # Of a custom network's config.


def write(
    folder: str | os.PathLike[str],
    config: NetworkConfig,
    weights: Mapping[str, Tensor],
    stats: LatentStats | None,
    card: ModelCard,
) -> None:
    record = {"architecture": architecture_record(config), "latent_stats": stats_record(stats)}
    save_model_folder(folder, kind=KIND, config=record, weights=weights, card=described(card, config))


def check_outside_runs(output: Path) -> None:
    """Refuse a model's output that is a run folder, the `model` in one, or among its checkpoints."""
    folder = output.resolve()
    for run in (folder, *folder.parents[:2]):
        if (folder in (run, run / "model") or folder.is_relative_to(run / "checkpoints")) and _is_run(run):
            raise FileExistsError(
                f"{output} would replace or hide the weights of the run {run}. Choose another output."
            )


def _is_run(folder: Path) -> bool:
    """Tell a folder that `train` has written to from any project that has a `config.yaml`."""
    config = folder / "config.yaml"
    has_results = (folder / "checkpoints").is_dir() or (folder / "summary.json").is_file()
    return has_results and config.is_file() and config.read_bytes().startswith(b"config_version")


def read(folder: Path, half: Half | None) -> FoundWeights:
    record = read_model_config(folder, kind=KIND)
    config = parse_architecture(record.get("architecture"), folder / CONFIG_FILE)
    prefix = network_class(config)._key_prefixes(half) if half and not is_custom(config) else ""
    weights = read_model_weights(folder, kind=KIND, prefix=prefix)
    stats = parse_stats(record.get("latent_stats"), folder / CONFIG_FILE)
    card = read_model_card(folder, kind=KIND)
    return FoundWeights(weights, config, half=only_half(weights), latent_stats=stats, card=card)


def read_run(run: Path, source: Path, half: Half | None, *, ema: bool) -> FoundWeights:
    """Read the weights that `source` names in the run folder `run`, with their architecture and statistics."""
    checkpoints = run / "checkpoints"
    if not list_steps(checkpoints) and read_run_weights(source, ema=ema) is None:
        return read(run / "model", half)
    # One read gives the weights and their statistics, as a live run may save again between two.
    optional = ["results", "ema"] if ema else ["results"]
    checkpoint = read_checkpoint(checkpoints if source == run else source, entries=["model"], optional=optional)
    weights = {**checkpoint.state["model"], **checkpoint.state.get("ema", {}).get("weights", {})}
    settings = read_config(run / "config.yaml")
    model = _parsed(Architecture, settings.get("model"), run / "config.yaml")
    wan = None if settings.get("wan") is None else _parsed(WanArchitecture, settings["wan"], run / "config.yaml")
    try:
        config = from_settings(settings.get("preset"), model, wan)
    except ValueError:
        raise ValueError(
            f"The run {run} trained the unknown preset {settings['preset']!r}. If that is a custom network, load it in "
            "Python, and add it to PRESETS first."
        ) from None
    prefixes = network_class(config)._key_prefixes(half)  # A run also holds the weights of its discriminator.
    weights = {key: value for key, value in weights.items() if key.startswith(prefixes)}
    card = read_model_card(run, kind=KIND)
    return FoundWeights(weights, config, latent_stats=_own_stats(checkpoint), offers_raw=True, card=card)


def _own_stats(checkpoint: Checkpoint) -> LatentStats | None:
    """Return a checkpoint's latent statistics, if they are those of the weights that were read from it."""
    results, averaged = checkpoint.state.get("results", {}), "ema" in checkpoint.state
    if "frozen_encoder" in results:
        belong = averaged or results["frozen_encoder"]
    else:  # Release 0.1.0 stored those of the last validation, however long ago that was.
        belong = averaged and "val_ema/psnr" in checkpoint.metrics
    return parse_stats(results.get("latent_stats"), Path(checkpoint.path)) if belong else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return record


def architecture_record(config: NetworkConfig) -> dict[str, Any]:
    """Return an architecture as it is stored."""
    if is_custom(config):
        return {_NETWORK: _CUSTOM, _DESCRIPTION: repr(config)}
    return {_NETWORK: _WAN, **vars(config)} if isinstance(config, WanArchitecture) else vars(config)


def parse_architecture(values: object, origin: Path) -> NetworkConfig:
    """Take back what `architecture_record` gave."""
    if isinstance(values, Mapping) and values.get(_NETWORK) == _CUSTOM:
        return StoredCustomConfig(str(values.get(_DESCRIPTION)))
    if isinstance(values, Mapping) and values.get(_NETWORK) == _WAN:
        return _parsed(WanArchitecture, {key: value for key, value in values.items() if key != _NETWORK}, origin)
    return _parsed(Architecture, values, origin)


def _parsed(kind: type[Config], values: object, origin: Path) -> Config:
    if not isinstance(values, Mapping):
        raise ValueError(f"{origin} does not describe a tokenizer's architecture.")
    try:
        return from_mapping(kind, values)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


def stats_record(stats: LatentStats | None) -> dict[str, Any] | None:
    """Return latent statistics as they are stored."""
    if stats is None:
        return None
    record: dict[str, Any] = {"mean": list(stats.mean), "std": list(stats.std)}
    if isinstance(stats, StatsByFrame):
        record |= {"frame_mean": list(map(list, stats.frame_mean)), "frame_std": list(map(list, stats.frame_std))}
    return record


def parse_stats(values: Any, origin: Path) -> LatentStats | None:
    """Take back what `stats_record` gave. Statistics that a diverged model left, which are not finite, are none."""
    try:
        if values is None or not all(math.isfinite(float(value)) for value in (*values["mean"], *values["std"])):
            return None
        if "frame_mean" in values:
            return from_rows(values["frame_mean"], values["frame_std"])
        return LatentStats(values["mean"], values["std"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f'{origin}: latent statistics need lists of numbers as "mean" and "std".') from None
