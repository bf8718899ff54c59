"""diffusers' `AutoencoderKLWan`, which is Wan's network under other names."""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle.videotokenizer.networks.latent_stats import LatentStats, StatsByFrame
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture

CLASS = "AutoencoderKLWan"
# The layers of a residual block: Wan's name, and diffusers'.
_LAYERS = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def published_key(key: str, config: WanArchitecture) -> str:
    return _renamed(key, *({theirs: wans for wans, theirs in names.items()} for names in (_stages(config), _LAYERS)))


def diffusers_key(key: str, config: WanArchitecture) -> str:
    return _renamed(key, _stages(config), _LAYERS)


def _renamed(key: str, stages: Mapping[str, str], layers: Mapping[str, str]) -> str:
    for stage, new_name in stages.items():
        if key.startswith(f"{stage}."):
            layer, dot, parameter = key.removeprefix(f"{stage}.").rpartition(".")
            return f"{new_name}.{layers.get(layer, layer)}{dot}{parameter}"
    return key


def _stages(config: WanArchitecture) -> dict[str, str]:
    """Return diffusers' name for each stage, by Wan's."""
    names = {"conv1": "quant_conv", "conv2": "post_quant_conv"}
    parts = {"conv1": "conv_in", "head.0": "norm_out", "head.2": "conv_out", "middle.1": "mid_block.attentions.0"}
    parts |= {"middle.0": "mid_block.resnets.0", "middle.2": "mid_block.resnets.1"}
    for half, way, blocks in (("encoder", "down", config.num_res_blocks), ("decoder", "up", config.num_res_blocks + 1)):
        for wans, theirs in (*parts.items(), *_level_stages(config, way, blocks)):
            names[f"{half}.{wans}"] = f"{half}.{theirs}"
    return names


def _level_stages(config: WanArchitecture, way: str, blocks: int) -> Iterator[tuple[str, str]]:
    """Yield both names of each block and resampling stage. Wan 2.1 numbers them through, and Wan 2.2 by level."""
    for level in range(len(config.channels_mult)):
        for index in range(blocks + 1):
            number = level * (blocks + 1) + index
            resampler = f"{way}sampler" if config.level_shortcuts else "upsamplers.0"
            by_level = f"{way}_blocks.{level}." + (f"resnets.{index}" if index < blocks else resampler)
            if config.level_shortcuts:
                yield f"{way}samples.{level}.{way}samples.{index}", by_level
            else:
                yield f"{way}samples.{number}", f"down_blocks.{number}" if way == "down" else by_level


def architecture(record: Mapping[str, Any]) -> WanArchitecture:
    patch_size = record.get("patch_size") or 1
    if record.get("attn_scales"):
        raise ValueError(f"it has attn_scales {record['attn_scales']!r}; only the middle block can have attention.")
    for key in ("in_channels", "out_channels"):
        if record.get(key, 3) != 3 * patch_size**2:
            raise ValueError(f"it has {key} {record.get(key, 3)!r}, but RGB pixels give {3 * patch_size**2}.")
    return WanArchitecture(
        channels=record["base_dim"],
        decoder_channels=record.get("decoder_base_dim") or record["base_dim"],
        channels_mult=record["dim_mult"],
        halves_time=record["temperal_downsample"],  # The spelling is Wan's.
        num_res_blocks=record["num_res_blocks"],
        latent_channels=record["z_dim"],
        patch_size=patch_size,
        level_shortcuts=record.get("is_residual", False),
    )


def architecture_keys(config: WanArchitecture) -> dict[str, Any]:
    """Return the keys that only building the network needs."""
    if config.temporal_compression > 4:
        raise ValueError(f"diffusers cannot hold this model: its {CLASS} encodes 4 frames at a time, and no more.")
    return {
        "base_dim": config.channels,
        "decoder_base_dim": config.decoder_channels,
        "dim_mult": list(config.channels_mult),
        "num_res_blocks": config.num_res_blocks,
        "attn_scales": [],
        "is_residual": config.level_shortcuts,
    }


def pipeline_keys(config: WanArchitecture, stats: LatentStats | None) -> dict[str, Any]:
    if isinstance(stats, StatsByFrame):
        raise ValueError("Wan's pipelines take one mean and std for each channel, but these differ by frame.")
    stats = stats or LatentStats((0,) * config.latent_channels, (1,) * config.latent_channels)
    return {
        "in_channels": 3 * config.patch_size**2,
        "out_channels": 3 * config.patch_size**2,
        "patch_size": config.patch_size if config.patch_size > 1 else None,
        "z_dim": config.latent_channels,
        "temperal_downsample": list(config.halves_time),
        "scale_factor_spatial": config.spatial_compression,
        "scale_factor_temporal": config.temporal_compression,
        "latents_mean": list(stats.mean),
        "latents_std": [std or 1.0 for std in stats.std],  # Pipelines divide by it.
    }
