"""What Wan's own weight files leave unsaid: their architecture, and their latent statistics."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from treadle.videotokenizer.networks.latent_stats import LatentStats
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture
from treadle.videotokenizer.presets import WAN_PRESETS

log = logging.getLogger(__name__)

FILES = ("Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
# Wan publishes these in its code, and applies them to whichever file it is given.
# fmt: off
PUBLISHED_STATS = {
    "wan2.1": LatentStats(
        mean=(-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
              0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921),
        std=(2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
             3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160),
    ),
    "wan2.2": LatentStats(
        mean=(-0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
              0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
              -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
              -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667),
        std=(0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
             0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
             0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
             0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744),
    ),
}
# fmt: on
_STAGE = re.compile(r"(?:en|de)coder\.(?:down|up)samples\.(\d+)\.(?:(?:down|up)samples\.(\d+)\.)?(.+)")


def is_wan(weights: Mapping[str, Tensor]) -> bool:
    return any(map(_STAGE.fullmatch, weights))


def architecture_of(weights: Mapping[str, Tensor]) -> WanArchitecture:
    """Read the architecture from the keys and shapes. What a single half does not show is as Wan published it."""
    nested = any(found[2] for key in weights if (found := _STAGE.fullmatch(key)))
    config = WAN_PRESETS["wan2.2" if nested else "wan2.1"]
    try:
        if "encoder.conv1.weight" in weights:
            config = _with_encoder(config, weights)
        if "decoder.conv1.weight" in weights:
            width, latent_channels = weights["decoder.conv1.weight"].shape[:2]
            patch_size = math.isqrt(len(weights["decoder.head.2.weight"]) // 3)
            base = width // config.channels_mult[-1]
            config = replace(config, decoder_channels=base, latent_channels=latent_channels, patch_size=patch_size)
    except (KeyError, ValueError, TypeError, ZeroDivisionError):
        pass  # Comparing the weights with the network then names the keys that are missing or misshapen.
    return config


def _with_encoder(config: WanArchitecture, weights: Mapping[str, Tensor]) -> WanArchitecture:
    stages: dict[tuple[int, int], dict[str, Tensor]] = {}
    for key, value in weights.items():
        if key.startswith("encoder.") and (found := _STAGE.fullmatch(key)):
            stages.setdefault((int(found[1]), int(found[2] or 0)), {})[found[3]] = value
    in_order = [stages[place] for place in sorted(stages)]
    widths = [len(stage["residual.6.bias"]) for stage in in_order if "residual.6.bias" in stage]
    halves_time = tuple("time_conv.bias" in stage for stage in in_order if "resample.1.bias" in stage)
    blocks = len(widths) // (len(halves_time) + 1)
    base, inputs = weights["encoder.conv1.weight"].shape[:2]
    return replace(
        config,
        channels=base,
        channels_mult=tuple(width // base for width in widths[::blocks]),
        halves_time=halves_time,
        num_res_blocks=blocks,
        latent_channels=len(weights["conv1.bias"]) // 2,
        patch_size=math.isqrt(inputs // 3),
    )


def published_stats(weights: Mapping[str, Tensor], file: Path) -> LatentStats | None:
    """Return the statistics of the published VAE whose latents these weights' are shaped like, if there is one."""
    config = architecture_of(weights)
    for name, known in WAN_PRESETS.items():
        if known.token_shape(65, 256, 256) == config.token_shape(65, 256, 256):
            if not re.search(r"wan_?2[._][12]_vae", file.name, re.IGNORECASE):
                message = "%s holds no latent statistics, so those of %s are taken. They fit only that VAE's latents."
                log.warning(message, file, name)
            return PUBLISHED_STATS[name]
    return None
