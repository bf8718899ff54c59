"""What a source of weights holds, and which architecture that is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from treadle.videotokenizer.loading import keys
from treadle.videotokenizer.networks.cosmos.architecture import Architecture, LatentStats
from treadle.videotokenizer.networks.cosmos.network import Autoencoder
from treadle.videotokenizer.presets import PRESETS

# The children that belong to one half only. A quantizer belongs to both.
PARTS = {"encoder": ("encoder", "quant_conv"), "decoder": ("post_quant_conv", "decoder")}


def prefixes(part: str | None) -> tuple[str, ...]:
    """How the keys of one half, or of both, begin."""
    children = PARTS[part] if part else (*PARTS["encoder"], *PARTS["decoder"])
    return tuple(f"{child}." for child in (*children, "quantizer"))


def part_held(weights: Mapping[str, Tensor]) -> str | None:
    """The only half that `weights` have, if they have but one."""
    halves = [half for half in PARTS if any(key.startswith(f"{half}.") for key in weights)]
    return halves[0] if len(halves) == 1 else None


@dataclass
class Stored:
    """Weights under the published keys, with whatever else their source says.

    Attributes:
        config: The architecture, where the source states it.
        evidence: Fields of the architecture that shapes do not show, but the source does.
        part: The only half that the source has, as with `encoder.jit`.
    """

    weights: dict[str, Tensor]
    config: Architecture | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    part: str | None = None
    latent_stats: LatentStats | None = None

    def weights_of(self, part: str | None) -> dict[str, Tensor]:
        if part and self.part not in (None, part):
            raise ValueError(f"The {part} was asked for, but there is only the {self.part}.")
        return _without_other_half(self.weights, part)

    def architecture(self, asked: Architecture | None, part: str | None) -> Architecture:
        """The one asked for, else the one stated, else the preset that fits; each as the evidence corrects it."""
        return replace(asked or self.config or _recognise(self.weights_of(part), part), **self.evidence)


def _without_other_half(weights: Mapping[str, Tensor], part: str | None) -> dict[str, Tensor]:
    unwanted = tuple(set(prefixes(None)) - set(prefixes(part)))
    return {key: value for key, value in weights.items() if not key.startswith(unwanted)}


def _recognise(weights: Mapping[str, Tensor], part: str | None) -> Architecture:
    if not any(key.startswith(prefixes(None)) for key in weights):
        raise ValueError(f"These are not a Cosmos tokenizer's weights. The keys are {keys.some(list(weights))}.")
    video = any(".conv3d." in key for key in weights)
    misfits = {}
    # Building a network to compare with takes a moment, so those of the right width go first.
    widths = {len(value) for key, value in weights.items() if ".mid." in key and value.ndim}
    for name, config in sorted(PRESETS.items(), key=lambda it: it[1].channels * it[1].channels_mult[-1] not in widths):
        if config.is_video == video:
            with torch.device("meta"):
                expected = _without_other_half(Autoencoder(config).state_dict(), part)
            misfits[name] = keys.compare(weights, expected)
            if not misfits[name].size:
                return config
    nearest = min(misfits, key=lambda name: misfits[name].size)
    raise ValueError(
        f"The weights fit no preset. Against the nearest, {nearest}: {misfits[nearest]}. "
        "For a custom model, pass preset=Architecture(...)."
    )
