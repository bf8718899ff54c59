"""The published tokenizers by name, and tiny models of Cosmos's designs for tests."""

import difflib
from dataclasses import replace
from typing import Any

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.wan.architecture import WanArchitecture


def _cosmos(family: str, time: int, space: int, *, patch: int, **changes: Any) -> Architecture:
    discrete, video = family[0] == "D", family[1] == "V"
    common = Architecture(
        media="video" if video else "image",
        bottleneck="fsq" if discrete else "ae",
        spatial_compression=space,
        temporal_compression=time,
        patch_size=patch,
        channels=128,
        channels_mult=(2, 4, 4),
        num_res_blocks=2,
        num_groups=1 if video else 32,
        z_channels=256 if family == "DI" else 16,
        latent_channels=6 if discrete else 16,
    )
    return replace(common, **changes)


def _tiny(family: str, time: int, space: int, *, patch: int, **changes: Any) -> Architecture:
    small = {"channels": 4, "num_groups": 1, "z_channels": 5, "latent_channels": 6 if family[0] == "D" else 4}
    return _cosmos(family, time, space, patch=patch, **(small | changes))


WAN_PRESETS = {
    "wan2.1": WanArchitecture(),
    "wan2.2": WanArchitecture(
        channels=160, decoder_channels=256, latent_channels=48, patch_size=2, level_shortcuts=True
    ),
}
PRESETS: dict[str, Architecture | WanArchitecture] = {
    "CV8x8x8-720p": _cosmos("CV", 8, 8, patch=4),
    "CV4x8x8-360p": _cosmos("CV", 4, 8, patch=2),
    "DV8x16x16-720p": _cosmos("DV", 8, 16, patch=4),
    "DV4x8x8-360p": _cosmos("DV", 4, 8, patch=2, z_channels=256),
    "CI8x8": _cosmos("CI", 1, 8, patch=2),
    "CI16x16": _cosmos("CI", 1, 16, patch=2),
    "DI8x8": _cosmos("DI", 1, 8, patch=2),
    # NVIDIA's config says 32 groups, but its TorchScript is reported to differ. An archive's own count wins on loading.
    "DI16x16": _cosmos("DI", 1, 16, patch=2, num_groups=1),
    "0.1-CV4x8x8": _cosmos("CV", 4, 8, patch=4, decoder_channels_mult=(2, 4)),
    "0.1-CV8x16x16": _cosmos("CV", 8, 16, patch=4),
    "0.1-DV4x8x8": _cosmos("DV", 4, 8, patch=4),
    "0.1-DV8x8x8": _cosmos("DV", 8, 8, patch=4),
    "0.1-CI8x8": _cosmos("CI", 1, 8, patch=4),
    "0.1-CI16x16": _cosmos("CI", 1, 16, patch=4),
    "0.1-DI8x8": _cosmos("DI", 1, 8, patch=4),
    "0.1-DI16x16": _cosmos("DI", 1, 16, patch=4),
    "tiny-CV": _tiny("CV", 8, 8, patch=4),
    "tiny-CV4": _tiny("CV", 4, 8, patch=2),
    "tiny-DV": _tiny("DV", 8, 16, patch=4),
    "tiny-DV-legacy": _tiny("DV", 8, 16, patch=4, legacy_mode=True),
    "tiny-CI": _tiny("CI", 1, 8, patch=4, num_groups=2),
    "tiny-DI": _tiny("DI", 1, 16, patch=2),
    **WAN_PRESETS,
}
"""The architectures that have names: NVIDIA's Cosmos tokenizers, Wan's VAEs, and `tiny-*` models for tests.

In a Cosmos name, `C` is continuous, `D` discrete, `V` video and `I` image. The numbers are the compression in time,
height and width. `Tokenizer(PRESETS[name])` builds an untrained model, and `Tokenizer.from_pretrained(name)` downloads
the published weights. The tiny models have none. Add the config of a custom `Network` here to train it as `preset=`.
"""
_WAN_REPOS = {"wan2.1": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "wan2.2": "Wan-AI/Wan2.2-TI2V-5B-Diffusers"}


def hub_id(name: str) -> str | None:
    """Return the hub repo of the preset called `name`, if it was published."""
    for known, architecture in PRESETS.items():
        if known.lower() == name.lower() and not known.startswith("tiny"):
            if known in _WAN_REPOS:
                return _WAN_REPOS[known]
            if not isinstance(architecture, Architecture):  # A user has added it.
                return None
            if known.startswith("0.1-"):
                return f"nvidia/Cosmos-0.1-Tokenizer-{known.removeprefix('0.1-')}"
            return f"nvidia/Cosmos-Tokenize1-{known}" + ("" if architecture.is_video else "-360p")
    return None


def preset(name: str) -> NetworkConfig:
    """Return the architecture called `name`, in any letter case."""
    for known, architecture in PRESETS.items():
        if known.lower() == name.lower():
            return architecture
    nearest = difflib.get_close_matches(name, PRESETS, n=1, cutoff=0)[0]
    raise ValueError(f"There is no preset {name!r}. Did you mean {nearest!r}? The presets are {', '.join(PRESETS)}.")


def from_settings(name: str | None, model: Architecture, wan: WanArchitecture | None) -> NetworkConfig:
    """Return the architecture that a run's `preset`, `model` and `wan` keys name."""
    return wan or (preset(name) if name and model == Architecture() else model)


def to_settings(config: NetworkConfig) -> dict[str, Any]:
    """Return the keys of a run that name this architecture: `model` for Cosmos, `wan` for Wan, else `preset`."""
    if isinstance(config, Architecture):
        return {"model": config}
    if isinstance(config, WanArchitecture):
        return {"wan": config}
    for name, known in PRESETS.items():
        if known == config:
            return {"preset": name}
    raise ValueError(f"{config} cannot be trained, as it is none of the presets. Add it to PRESETS under a name.")
