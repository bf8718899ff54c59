"""What a model is made of: the size of its network, its codec and its three encoders. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from treadle.flowaudio.networks.flow_shape import check_predicts

CUSTOM_CODEC = "custom:"  # Stored. The kind of a user's codec is `custom:IDENTITY:SAMPLES_PER_LATENT`.
_MAX_WIDTH = 1 << 16
_MAX_BLOCKS = 1000
_MIN_CLIP_S, _MAX_CLIP_S = 1e-4, 3600


@dataclass(frozen=True)
class CodecConfig:
    """The settings of the codec, which turns sound into latents and back.

    Args:
        kind: `"bands"` keeps the amplitudes of frequency bands, `"mel"` keeps smoothed log-mel frames, and `"vae"` is
            MMAudio's VAE and vocoder. Only `"vae"` has weights. A model with a `Codec` of your own records a kind that
            starts with `custom:`, which you do not set yourself.
        sample_rate: The rate of the model's sound in Hz: 16000 or 44100.
        channels: How many channels a latent of `"bands"` or `"mel"` has, at most 160 at 16 kHz and 256 at 44.1 kHz.
            More channels keep more detail, and need a wider network. `"vae"` has a fixed number.
        vae: For `"vae"`, the VAE's weights file. By default the published one is downloaded.
        vocoder: For `"vae"`, the vocoder's weights file. By default the published one is downloaded.
    """

    kind: str = "mel"
    sample_rate: int = 16_000
    channels: int = 40
    vae: str | None = None
    vocoder: str | None = None

    def __post_init__(self) -> None:
        if is_custom(self):
            if not 8000 <= self.sample_rate <= 192_000:
                raise ValueError(f"A custom codec's sample_rate must be from 8000 to 192000, not {self.sample_rate}.")
            return
        if self.sample_rate not in (16_000, 44_100):
            raise ValueError(f"The codec's sample_rate must be 16000 or 44100, not {self.sample_rate}.")
        most = 160 if self.sample_rate == 16_000 else 256
        if not (least := 2 if self.kind == "bands" else 1) <= self.channels <= most:
            raise ValueError(f"The codec's channels must be from {least} to {most}, not {self.channels}.")


@dataclass(frozen=True)
class EncoderConfig:
    """The settings of a frozen encoder of video or text.

    Args:
        kind: Which encoder. `"small"` has no weights, and serves as `clip`, `sync` or `text`. MMAudio's are `"clip"`,
            as `clip` or `text`, and `"synchformer"`, as `sync`. `"hub"` is any `transformers` model, as `clip` or
            `text`. `"tokenizer"` is a continuous video `Tokenizer`, as `clip` or `sync`.
        source: Where the weights are: a hub id, a folder or a file. `"hub"` and `"tokenizer"` need one. MMAudio's
            encoders default to the published weights.
    """

    kind: str = "small"
    source: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    """The settings of a whole model: the size of its flow network, its codec and its three encoders.

    The widths of the network's inputs follow from the codec and the encoders. `PRESETS` holds MMAudio's five configs.

    Args:
        version: Which of MMAudio's two architectures, 1 or 2. They differ in the input layers and the time embedding.
        width: The transformer's hidden size. It must be a multiple of twice `heads`.
        heads: The number of attention heads.
        joint_blocks: The number of blocks that attend over the sound, the video and the text together.
        fused_blocks: The number of blocks after the joint ones, which attend over the sound alone.
        duration_s: The length of a training clip in seconds. It is also the default length of a generated window.
        min_sigma: The standard deviation of the noise that is left at the data end of the flow-matching path.
        codec: The codec, which turns sound into latents and back.
        clip: The encoder of what the video shows. It is named after CLIP, which MMAudio uses here. The joint blocks
            attend to its tokens.
        sync: The encoder of when things happen in the video. Each latent is conditioned on the token of its moment.
        text: The encoder of prompts and captions.
        trained_with: Digests of the codec and encoder weights that training read from local paths. Training fills this
            in. The model warns if it later finds other weights at those paths.
        predicts: What the network's last layer outputs: `"velocity"`, as in MMAudio, or `"data"`, the clean latents.
            With `"data"`, a narrow network need not carry the noise through its layers, and leaves less in the sound.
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
        check_predicts(self.predicts)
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


def is_custom(codec: CodecConfig) -> bool:
    """Return whether `codec` stands for a user's own `Codec`, which no config can build."""
    return codec.kind.startswith(CUSTOM_CODEC)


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
"""The `ModelConfig` of each of MMAudio's published models, by the name that `FlowAudio.from_pretrained` takes."""
