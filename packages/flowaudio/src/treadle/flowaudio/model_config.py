"""What a model is made of: the size of its network, its codec and its three encoders. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

_MAX_WIDTH = 1 << 16
_MAX_BLOCKS = 1000
_MIN_CLIP_S, _MAX_CLIP_S = 1e-4, 3600


@dataclass(frozen=True)
class CodecConfig:
    """The settings of the codec, which turns sound into latents and back.

    Attributes:
        kind: "bands" (keeps level and pitch), "mel" (smoothed log-mel frames) or "vae" (MMAudio's VAE and vocoder).
            Only "vae" has weights.
        sample_rate: 16000 or 44100.
        channels: Width of the latents, but for "vae". More keep more detail, and take a wider network to learn.
        vae: Weights file of the "vae" codec's VAE; by default the published one.
        vocoder: Weights file of its vocoder; by default the published one.
    """

    kind: str = "mel"
    sample_rate: int = 16_000
    channels: int = 40
    vae: str | None = None
    vocoder: str | None = None

    def __post_init__(self) -> None:
        if self.sample_rate not in (16_000, 44_100):
            raise ValueError(f"The codec's sample_rate must be 16000 or 44100, not {self.sample_rate}.")
        most = 160 if self.sample_rate == 16_000 else 256
        if not (least := 2 if self.kind == "bands" else 1) <= self.channels <= most:
            raise ValueError(f"The codec's channels must be from {least} to {most}, not {self.channels}.")


@dataclass(frozen=True)
class EncoderConfig:
    """The settings of a frozen encoder of video or text.

    Attributes:
        kind: Which encoder. "small" needs no download; "clip" and "synchformer" are MMAudio's.
        source: Where its weights are (hub id, folder or file); by default the published ones.
    """

    kind: str = "small"
    source: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    """The settings of a whole model. The widths of the network's inputs follow from the codec and the encoders.

    Attributes:
        version: 1 or 2, as MMAudio's networks.
        predicts: What the network's last layer gives: the "velocity", as MMAudio's, or the clean "data", from which
            the velocity follows. A narrow network then need not carry the noise, and leaves less of it in the sound.
        duration_s: Length of the training clips, and so the default length of a generated window.
        min_sigma: Noise left at the data end of the flow-matching path.
        clip: Encoder of what the video shows, named after MMAudio's, which is CLIP. Its tokens are attended to.
        sync: Encoder of when things happen. Its tokens are added to the latents' conditions, in time order.
        trained_with: By role, a digest of the weights that a part had in training, for those read from a local path.
            Training fills it in, and a model warns if it finds other weights there.
    """

    version: int = 1
    width: int = 96
    heads: int = 3
    joint_blocks: int = 2
    fused_blocks: int = 2
    duration_s: float = 2.0
    min_sigma: float = 0.0
    codec: CodecConfig = field(default_factory=CodecConfig)
    clip: EncoderConfig = field(default_factory=EncoderConfig)
    sync: EncoderConfig = field(default_factory=EncoderConfig)
    text: EncoderConfig = field(default_factory=EncoderConfig)
    trained_with: dict[str, str] = field(default_factory=dict, compare=False)
    predicts: str = "velocity"

    def __post_init__(self) -> None:
        if self.version not in (1, 2):
            raise ValueError(f"The model's version must be 1 or 2, not {self.version}.")
        if self.predicts not in ("velocity", "data"):
            raise ValueError(f"The model predicts velocity or data, not {self.predicts!r}.")
        if min(self.heads, self.width) < 1 or self.width % (2 * self.heads):
            raise ValueError(f"The model's width ({self.width}) must be a multiple of twice its heads ({self.heads}).")
        if self.width > _MAX_WIDTH:
            raise ValueError(f"The model's width must be at most {_MAX_WIDTH}, not {self.width}.")
        for key, low, high in (
            ("joint_blocks", 1, _MAX_BLOCKS),
            ("fused_blocks", 0, _MAX_BLOCKS),
            ("duration_s", _MIN_CLIP_S, _MAX_CLIP_S),
        ):
            if not low <= getattr(self, key) <= high:
                raise ValueError(f"The model's {key} must be from {low} to {high}, not {getattr(self, key)}.")
        if not 0 <= self.min_sigma < 1:
            raise ValueError(f"The model's min_sigma must be at least 0 and below 1, not {self.min_sigma}.")


def network_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the keys of `config` that describe the flow network, under the names that `NetworkShape` has too."""
    keys = ("version", "width", "heads", "joint_blocks", "fused_blocks", "predicts")
    return {key: getattr(config, key) for key in keys}


def has_weights(config: ModelConfig) -> bool:
    """Return whether the codec or any of the encoders is a network."""
    return config.codec.kind == "vae" or any(each.kind != "small" for each in (config.clip, config.sync, config.text))


def with_paths(config: ModelConfig, change: Callable[[str], str]) -> ModelConfig:
    """Return `config` with `change` applied to every path or hub id of its codec and encoders."""

    def changed(part: Any, *keys: str) -> Any:
        return replace(part, **{key: change(getattr(part, key)) for key in keys if getattr(part, key)})

    encoders = {role: changed(getattr(config, role), "source") for role in ("clip", "sync", "text")}
    return replace(config, codec=changed(config.codec, "vae", "vocoder"), **encoders)


def absolute_if_local(source: str) -> str:
    """Return `source` as an absolute path if it exists here, and otherwise unchanged, since it may be a hub id."""
    return str(Path(source).absolute()) if Path(source).exists() else source


def _published(version: int, sample_rate: int, heads: int, joint_blocks: int) -> ModelConfig:
    return ModelConfig(
        version=version,
        width=64 * heads,
        heads=heads,
        joint_blocks=joint_blocks,
        fused_blocks=2 * joint_blocks,
        duration_s=8.0,
        codec=CodecConfig("vae", sample_rate),
        clip=EncoderConfig("clip"),
        sync=EncoderConfig("synchformer"),
        text=EncoderConfig("clip"),
    )


PRESETS = {
    "small_16k": _published(1, 16_000, heads=7, joint_blocks=4),
    "small_44k": _published(1, 44_100, heads=7, joint_blocks=4),
    "medium_44k": _published(1, 44_100, heads=14, joint_blocks=4),
    "large_44k": _published(1, 44_100, heads=14, joint_blocks=7),
    "large_44k_v2": _published(2, 44_100, heads=14, joint_blocks=7),
}
