"""diffusers' `AutoencoderKLCosmos`, which is the continuous Cosmos video network under other names."""

import re
from collections.abc import Mapping
from typing import Any

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.latent_stats import LatentStats, rows_of

CLASS = "AutoencoderKLCosmos"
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


def published_key(key: str, config: Architecture) -> str:
    return _renamed(key, dict(_NAMES), len(config.decoder_mult))


def diffusers_key(key: str, config: Architecture) -> str:
    return _renamed(key, {published: theirs for theirs, published in _NAMES}, len(config.decoder_mult))


def _renamed(key: str, names: Mapping[str, str], decoder_levels: int) -> str:
    key = re.sub(rf"\b({'|'.join(map(re.escape, names))})\b", lambda found: names[found[0]], key)
    # diffusers numbers the decoder's levels in running order, NVIDIA from the finest.
    return re.sub(r"\b(up|up_blocks)\.(\d+)", lambda found: f"{found[1]}.{decoder_levels - 1 - int(found[2])}", key)


def architecture(record: Mapping[str, Any]) -> Architecture:
    if record.get("patch_type", "haar") != "haar":
        raise ValueError(f"it has patch_type {record['patch_type']!r}; only 'haar' can be loaded.")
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


def architecture_keys(config: Architecture) -> dict[str, Any]:
    """Return the keys that only building the network needs. Refuse one that diffusers cannot hold, with all reasons."""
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
            f"diffusers cannot hold this model, which {' and '.join(reasons)}. Its {CLASS} is a video model "
            "with the bottleneck ae, z_channels equal to latent_channels, num_groups=1 and no legacy_mode."
        )
    decoder_widths = [config.channels * mult for mult in config.decoder_mult]
    return {
        "encoder_block_out_channels": [config.channels * mult for mult in (1, *config.channels_mult)],
        "decode_block_out_channels": [*decoder_widths, decoder_widths[-1]],
        "attention_resolutions": [],
        "num_layers": config.num_res_blocks,
        "patch_size": config.patch_size,
        "patch_type": "haar",
    }


def pipeline_keys(config: NetworkConfig, stats: LatentStats | None) -> dict[str, Any]:
    record: dict[str, Any] = {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": config.latent_channels,
        "spatial_compression_ratio": config.spatial_compression,
        "temporal_compression_ratio": config.frames_per_token,
        "scaling_factor": 1.0,
    }
    if stats is None:
        return record | {"latents_mean": None, "latents_std": None}  # Left out, they would be those of NVIDIA's model.
    means, stds = ([value for row in rows for value in row] for rows in rows_of(stats))
    return record | {"latents_mean": means, "latents_std": stds}
