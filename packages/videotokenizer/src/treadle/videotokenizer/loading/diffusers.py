"""Folders of diffusers' `AutoencoderKLCosmos`, which is the continuous video network under other names."""

import re
from pathlib import Path

from treadle.checkpointing import read_weights
from treadle.videotokenizer.loading.model_folder import read_json
from treadle.videotokenizer.loading.weights import FoundWeights
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.network import CosmosNetwork
from treadle.videotokenizer.networks.interface import Half

_RENAMES = (
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0", "mid.attn_1.0"),
    (r"mid_block\.temp_attentions\.0", "mid.attn_1.1"),
    (r"down_blocks", "down"),
    (r"resnets", "block"),
    (r"(down|up)samplers\.0\.(conv\d)", r"\1sample.\2.conv3d"),
    (r"conv_s\.", "0.conv3d."),
    (r"conv_t\.", "1.conv3d."),
    (r"conv_shortcut", "nin_shortcut.conv3d"),
    (r"to_([qkv])\.", r"\1.conv3d."),
    (r"to_out\.0", "proj_out.conv3d"),
    (r"quant_conv", "quant_conv.conv3d"),
)


def published_key(key: str, decoder_levels: int) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    # diffusers numbers the decoder's levels in running order, NVIDIA from the finest.
    return re.sub(r"up_blocks\.(\d+)", lambda found: f"up.{decoder_levels - 1 - int(found[1])}", key)


def read(config_file: Path, weights_file: Path, half: Half | None) -> FoundWeights:
    config = _architecture(config_file)
    weights = read_weights(weights_file, prefix=CosmosNetwork.key_prefixes(half) if half else "").tensors
    return FoundWeights({published_key(key, len(config.decoder_mult)): value for key, value in weights.items()}, config)


def _architecture(path: Path) -> Architecture:
    record = read_json(path)
    if record.get("_class_name") != "AutoencoderKLCosmos":
        raise ValueError(f"{path} describes {record.get('_class_name')!r}; only AutoencoderKLCosmos can be loaded.")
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
