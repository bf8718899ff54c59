"""Folders of diffusers' `AutoencoderKLCosmos`, which is the continuous video network under other names."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.videotokenizer.loading.model_folder import CONFIG_FILE, read_json
from treadle.videotokenizer.loading.weights import FoundWeights
from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.network import CosmosNetwork
from treadle.videotokenizer.networks.interface import Half
from treadle.videotokenizer.networks.latent_stats import LatentStats, from_rows, rows_of

log = logging.getLogger(__name__)

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
# diffusers needs the first. The second tells an export, which may be replaced, from a pipeline's own VAE.
METADATA = {"format": "pt", "written_by": "treadle"}
_CLASS = "AutoencoderKLCosmos"
# Parts of a key: diffusers', and the published one. Each stands between dots, and the first that fits is taken.
_NAMES = (
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1.0"),
    ("mid_block.temp_attentions.0", "mid.attn_1.1"),
    ("down_blocks", "down"),
    ("up_blocks", "up"),
    ("resnets", "block"),
    *((f"{way}samplers.0.conv{n}", f"{way}sample.conv{n}.conv3d") for way in ("down", "up") for n in (1, 2, 3)),
    ("conv_s", "0.conv3d"),
    ("conv_t", "1.conv3d"),
    ("conv_shortcut", "nin_shortcut.conv3d"),
    *((f"to_{name}", f"{name}.conv3d") for name in "qkv"),
    ("to_out.0", "proj_out.conv3d"),
    ("quant_conv", "quant_conv.conv3d"),
    ("post_quant_conv", "post_quant_conv.conv3d"),
)


def published_key(key: str, decoder_levels: int) -> str:
    return _renamed(key, dict(_NAMES), decoder_levels)


def diffusers_key(key: str, decoder_levels: int) -> str:
    return _renamed(key, {published: theirs for theirs, published in _NAMES}, decoder_levels)


def _renamed(key: str, names: Mapping[str, str], decoder_levels: int) -> str:
    key = re.sub(rf"\b({'|'.join(map(re.escape, names))})\b", lambda found: names[found[0]], key)
    # diffusers numbers the decoder's levels in running order, NVIDIA from the finest.
    return re.sub(r"\b(up|up_blocks)\.(\d+)", lambda found: f"{found[1]}.{decoder_levels - 1 - int(found[2])}", key)


def read(config_file: Path, weights_file: Path, half: Half | None) -> FoundWeights:
    record = read_json(config_file)
    config = _architecture(record, config_file)
    weights = read_weights(weights_file, prefix=CosmosNetwork.key_prefixes(half) if half else "").tensors
    weights = {published_key(key, len(config.decoder_mult)): value for key, value in weights.items()}
    return FoundWeights(weights, config, latent_stats=_stats(record, config.latent_channels, config_file))


def write(folder: Path, config: NetworkConfig, weights: Mapping[str, Tensor], stats: LatentStats | None) -> None:
    """Write the two files that diffusers' `from_pretrained` opens. diffusers need not be installed."""
    config = checked_architecture(config)
    decoder_widths = [config.channels * mult for mult in config.decoder_mult]
    record = {
        "_class_name": _CLASS,
        "encoder_block_out_channels": [config.channels * mult for mult in (1, *config.channels_mult)],
        "decode_block_out_channels": [*decoder_widths, decoder_widths[-1]],
        "attention_resolutions": [],
        "num_layers": config.num_res_blocks,
        "patch_size": config.patch_size,
        "patch_type": "haar",
        **pipeline_config(config, stats),
    }
    (folder / CONFIG_FILE).write_text(json.dumps(record, indent=2) + "\n")
    tensors = {diffusers_key(key, len(decoder_widths)): value.cpu().contiguous() for key, value in weights.items()}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors, METADATA))


def checked_architecture(config: NetworkConfig) -> Architecture:
    """Refuse a model that diffusers cannot hold, with all the reasons."""
    if not isinstance(config, Architecture):
        raise ValueError(f"diffusers has no class for {config}.")
    limits = {
        "is for images": not config.is_video,
        f"has the bottleneck {config.bottleneck}": config.bottleneck != "ae",
        f"has z_channels={config.z_channels} but latent_channels={config.latent_channels}": (
            config.z_channels != config.latent_channels
        ),
        f"has num_groups={config.num_groups}": config.num_groups != 1,
        "has legacy_mode on": config.legacy_mode and config.temporal_halvings > 0,
    }
    if reasons := [reason for reason, applies in limits.items() if applies]:
        raise ValueError(
            f"diffusers cannot hold this model, which {' and '.join(reasons)}. Its {_CLASS} is a video model "
            "with the bottleneck ae, z_channels equal to latent_channels, num_groups=1 and no legacy_mode."
        )
    return config


def pipeline_config(config: NetworkConfig, stats: LatentStats | None) -> dict[str, Any]:
    """Return the keys of a VAE's config that pipelines read."""
    record: dict[str, Any] = {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": config.latent_channels,
        "spatial_compression_ratio": config.spatial_compression,
        "temporal_compression_ratio": config.frames_per_token,
        "scaling_factor": 1.0,
    }
    if stats is None:
        log.warning(
            "This model has no latent statistics, so a pipeline will not normalise its latents. If its transformer "
            "expects that, take the latent_stats of the pipeline's own vae folder."
        )
        return record | {"latents_mean": None, "latents_std": None}  # Left out, they would be those of NVIDIA's model.
    means, stds = ([value for row in rows for value in row] for rows in rows_of(stats))
    return record | {"latents_mean": means, "latents_std": stds}


def _stats(record: Mapping[str, Any], channels: int, path: Path) -> LatentStats | None:
    """Return the statistics as pipelines read them: each channel's values in turn, one for each latent frame."""
    if record.get("latents_mean") is None:
        return None
    try:
        lists = [record["latents_mean"], record["latents_std"]]
        return from_rows(*torch.tensor(lists, dtype=torch.float64).view(2, channels, -1).tolist())
    except (KeyError, TypeError, ValueError, RuntimeError):
        log.warning(
            "%s: latents_mean and latents_std do not fit its %d channels, so they are left out.", path, channels
        )
        return None


def _architecture(record: Mapping[str, Any], path: Path) -> Architecture:
    if record.get("_class_name") != _CLASS:
        raise ValueError(f"{path} describes {record.get('_class_name')!r}; only {_CLASS} can be loaded.")
    if record.get("patch_type", "haar") != "haar":
        raise ValueError(f"{path} has patch_type {record['patch_type']!r}; only 'haar' can be loaded.")
    try:
        base, *encoder_widths = record["encoder_block_out_channels"]
        return Architecture(
            spatial_compression=record["spatial_compression_ratio"],
            temporal_compression=record["temporal_compression_ratio"],
            patch_size=record["patch_size"],
            channels=base,
            channels_mult=tuple(width // base for width in encoder_widths),
            decoder_channels_mult=tuple(width // base for width in record["decode_block_out_channels"][:-1]),
            num_res_blocks=record["num_layers"],
            z_channels=record["latent_channels"],
            latent_channels=record["latent_channels"],
        )
    except KeyError as error:
        raise ValueError(f"{path} lacks the key {error}.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{path} does not describe a network that can be built: {error}") from None
