"""diffusers' folders of a VAE. diffusers need not be installed to read or write one.

Each of its classes has a module here, which translates its keys and its config: `published_key` and `diffusers_key`;
`architecture` and `architecture_keys`; and `pipeline_keys`, the part of the config that pipelines read.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.videotokenizer.loading import diffusers_cosmos, diffusers_wan
from treadle.videotokenizer.loading.model_folder import CONFIG_FILE, read_json
from treadle.videotokenizer.loading.weights import FoundWeights
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.interface import Half
from treadle.videotokenizer.networks.latent_stats import LatentStats, from_rows
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture

log = logging.getLogger(__name__)

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
# diffusers needs the first. The second tells an export, which may be replaced, from a pipeline's own VAE.
METADATA = {"format": "pt", "written_by": "treadle"}
_PREFIXES = {"encoder": ("encoder.", "quant_conv."), "decoder": ("decoder.", "post_quant_conv.")}


def read(config_file: Path, weights_file: Path, half: Half | None) -> FoundWeights:
    record = read_json(config_file)
    config = _architecture(record, config_file)
    weights = read_weights(weights_file, prefix=_PREFIXES[half] if half else "").tensors
    weights = {_class_of(config).published_key(key, config): value for key, value in weights.items()}
    return FoundWeights(weights, config, latent_stats=_stats(record, config, config_file))


def write(folder: Path, config: NetworkConfig, weights: Mapping[str, Tensor], stats: LatentStats | None) -> None:
    """Write the two files that diffusers' `from_pretrained` opens."""
    check_exportable(config)
    theirs = _class_of(config)
    record = {"_class_name": theirs.CLASS, **theirs.architecture_keys(config), **pipeline_config(config, stats)}
    (folder / CONFIG_FILE).write_text(json.dumps(record, indent=2) + "\n")
    tensors = {theirs.diffusers_key(key, config): value.cpu().contiguous() for key, value in weights.items()}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors, METADATA))


def check_exportable(config: NetworkConfig) -> None:
    """Refuse a model that diffusers cannot hold."""
    if not isinstance(config, Architecture | WanArchitecture):
        raise ValueError(f"diffusers has no class for {config}.")
    _class_of(config).architecture_keys(config)


def pipeline_config(config: NetworkConfig, stats: LatentStats | None) -> dict[str, Any]:
    """Return the keys of a VAE's config that pipelines read."""
    if stats is None:
        log.warning(
            "This model has no latent statistics, so a pipeline will not normalise its latents. If its transformer "
            "expects that, take the latent_stats of the pipeline's own vae folder."
        )
    record: dict[str, Any] = _class_of(config).pipeline_keys(config, stats)
    return record


def is_wan(config: NetworkConfig) -> bool:
    """Tell whether pipelines expect this model to behave as `AutoencoderKLWan` does."""
    return isinstance(config, WanArchitecture)


def _class_of(config: NetworkConfig) -> ModuleType:
    return diffusers_wan if is_wan(config) else diffusers_cosmos


def _stats(record: Mapping[str, Any], config: NetworkConfig, path: Path) -> LatentStats | None:
    """Return the statistics as pipelines read them. Cosmos's have a value for each latent frame, channel by channel."""
    if record.get("latents_mean") is None:
        return None
    channels = config.latent_channels
    try:
        values = torch.tensor([record["latents_mean"], record["latents_std"]], dtype=torch.float64)
        return from_rows(*values.view(2, channels, 1 if is_wan(config) else -1).tolist())
    except (KeyError, TypeError, ValueError, RuntimeError):
        log.warning(
            "%s: latents_mean and latents_std do not fit its %d channels, so they are left out.", path, channels
        )
        return None


def _architecture(record: Mapping[str, Any], path: Path) -> NetworkConfig:
    known = {theirs.CLASS: theirs for theirs in (diffusers_cosmos, diffusers_wan)}
    if str(name := record.get("_class_name")) not in known:
        raise ValueError(f"{path} describes {name!r}; only {' and '.join(known)} can be loaded.")
    try:
        config: NetworkConfig = known[name].architecture(record)
    except KeyError as error:
        raise ValueError(f"{path} lacks the key {error}.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{path} does not describe a network that can be built: {error}") from None
    return config
