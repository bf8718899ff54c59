"""The settings of a Cosmos network. Importing this does not import torch."""

import math
from dataclasses import dataclass

from treadle.videotokenizer.networks.config import CONTINUOUS, DISCRETE, NetworkConfig

MAX_LFQ_BITS = 24
# Far past any network that can be trained. Beyond them, building one would hang or overflow before memory ran out.
_MAX_NUMBER = 2**20
_OTHER_MAXIMA = {"num_res_blocks": 1024, "num_quantizers": 1024, "codebook_size": 2**31}
_MAX_LEVELS = 64


@dataclass(frozen=True)
class Architecture(NetworkConfig):
    """The settings of a Cosmos network. The defaults give a continuous 4x8x8 video model that trains on a laptop.

    Args:
        media: `video` for the causal 3D network, or `image` for the 2D network.
        bottleneck: `ae` for plain latents, or `vae` for a Gaussian posterior. For integer tokens, `fsq` (finite scalar
            quantization), `residual_fsq`, `lfq` (lookup-free quantization) or `vq` (a learned codebook).
        spatial_compression: How many pixels one token covers, along the height and along the width. It is a power of
            two, and at least `patch_size`.
        temporal_compression: How many frames each latent frame after the first one covers. It is a power of two, from
            `patch_size` to `spatial_compression`. An image model ignores it.
        patch_size: The factor by which a wavelet transform compresses each axis before the first layer: 1, 2, 4 or 8.
        channels: The base width of the network.
        channels_mult: The width of each level of the encoder, in multiples of `channels`.
        decoder_channels_mult: The width of each level of the decoder. By default it is `channels_mult`.
        num_res_blocks: The number of residual blocks in each level of the encoder. A level of the decoder has one more.
        num_groups: The number of groups in each group norm.
        z_channels: The width of the encoder's output and the decoder's input. A 1x1 convolution on each side maps
            between it and `latent_channels`.
        latent_channels: The number of channels of a latent. FSQ needs one for each entry of `levels`. LFQ turns each
            channel into one bit, and takes 24 at most.
        levels: For FSQ and residual FSQ, how many values each channel is rounded to. Their product is the vocabulary
            size.
        num_quantizers: The number of stages of residual FSQ. Each stage quantizes what the earlier ones left, and their
            codes are summed.
        codebook_size: The number of entries in VQ's codebook.
        legacy_mode: Upsample time in the decoder's first levels, as the oldest Cosmos checkpoints do.

    Raises:
        ValueError: If the settings do not describe a network whose output has its input's shape.
    """

    media: str = "video"
    bottleneck: str = "ae"
    spatial_compression: int = 8
    temporal_compression: int = 4
    patch_size: int = 4
    channels: int = 32
    channels_mult: tuple[int, ...] = (1, 2)
    decoder_channels_mult: tuple[int, ...] | None = None
    num_res_blocks: int = 1
    num_groups: int = 1
    z_channels: int = 16
    latent_channels: int = 16
    levels: tuple[int, ...] = (8, 8, 8, 5, 5, 5)
    num_quantizers: int = 4
    codebook_size: int = 8192
    legacy_mode: bool = False

    def __post_init__(self) -> None:
        # YAML and JSON hand over lists, and people type "FSQ" as the papers do.
        for name in ("channels_mult", "decoder_channels_mult", "levels"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in ("media", "bottleneck"):
            object.__setattr__(self, name, str(getattr(self, name)).lower())
        self._check_values()
        self._check_levels()
        self._check_bottleneck()

    @property
    def decoder_mult(self) -> tuple[int, ...]:
        """The width of each level of the decoder: `decoder_channels_mult`, or `channels_mult` if that is None."""
        return self.channels_mult if self.decoder_channels_mult is None else self.decoder_channels_mult

    @property
    def spatial_halvings(self) -> int:
        """How many times the encoder halves the height and width after the wavelet transform."""
        return (self.spatial_compression // self.patch_size).bit_length() - 1

    @property
    def temporal_halvings(self) -> int:
        """How many times the encoder halves the frames after the wavelet transform."""
        return (self.temporal_compression // self.patch_size).bit_length() - 1 if self.is_video else 0

    @property
    def vocabulary_size(self) -> int | None:
        """How many values an index can take, in each stage for residual FSQ. None for a continuous model."""
        if self.bottleneck in ("fsq", "residual_fsq"):
            return math.prod(self.levels)
        return {"lfq": 1 << self.latent_channels, "vq": self.codebook_size}.get(self.bottleneck)

    def token_shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        """Return the shape of a clip's tokens without the batch axis. Residual FSQ's stages come first."""
        stages = (self.num_quantizers,) if self.bottleneck == "residual_fsq" else ()
        return (*stages, *super().token_shape(frames, height, width))

    def _check_values(self) -> None:
        for name, allowed in (("media", ("video", "image")), ("bottleneck", CONTINUOUS + DISCRETE)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose from {', '.join(allowed)}.")
        for name, value in vars(self).items():
            if name not in ("media", "bottleneck", "legacy_mode") and value is not None:
                numbers = value if isinstance(value, tuple) else (value,)
                if not numbers or any(not isinstance(number, int) or number < 1 for number in numbers):
                    raise ValueError(f"{name} is {value!r}; it takes whole numbers of 1 or more.")
                if max(numbers) > (highest := _OTHER_MAXIMA.get(name, _MAX_NUMBER)):
                    raise ValueError(f"{name} is {value!r}; it takes {highest} at most.")
                if len(numbers) > _MAX_LEVELS:
                    raise ValueError(f"{name} has {len(numbers)} entries; it takes {_MAX_LEVELS} at most.")
        if self.patch_size not in (1, 2, 4, 8):
            raise ValueError(f"patch_size is {self.patch_size}; choose 1, 2, 4 or 8.")
        for name in ("spatial_compression", "temporal_compression")[: 1 + self.is_video]:
            factor = getattr(self, name)
            if factor.bit_count() != 1 or factor < self.patch_size:
                raise ValueError(
                    f"{name} is {factor}; it must be a power of two, patch_size ({self.patch_size}) or more."
                )
        if self.channels % self.num_groups:
            raise ValueError(f"channels ({self.channels}) must be a multiple of num_groups ({self.num_groups}).")

    def _check_levels(self) -> None:
        """Refuse a network whose output would not have its input's shape."""
        if self.temporal_halvings > self.spatial_halvings:
            raise ValueError(
                f"temporal_compression ({self.temporal_compression}) cannot exceed "
                f"spatial_compression ({self.spatial_compression})."
            )
        encoder = decoder = self.spatial_halvings + self.is_video
        if self.temporal_halvings and not self.legacy_mode:
            decoder = max(decoder, self.temporal_halvings + 2)
        decoder_name = "channels_mult" if self.decoder_channels_mult is None else "decoder_channels_mult"
        for name, needed in (("channels_mult", encoder), (decoder_name, decoder)):
            if len(getattr(self, name)) < needed:
                raise ValueError(
                    f"{name} is {list(getattr(self, name))}, but this compression needs {needed} levels with "
                    f"patch_size {self.patch_size}. Add a level, or raise patch_size."
                )

    def _check_bottleneck(self) -> None:
        if self.bottleneck in ("fsq", "residual_fsq"):
            if self.latent_channels != len(self.levels):
                raise ValueError(
                    f"FSQ needs one latent channel per level: set latent_channels={len(self.levels)} "
                    f"(it is {self.latent_channels}), or change levels."
                )
            # Past 256 levels bfloat16 cannot tell the codes apart; indices are int32.
            if not all(2 <= level <= 256 for level in self.levels) or math.prod(self.levels) > 2**31:
                raise ValueError(f"levels is {list(self.levels)}; each must be 2 to 256, their product 2**31 at most.")
        if self.bottleneck == "lfq" and self.latent_channels > MAX_LFQ_BITS:
            raise ValueError(f"LFQ takes {MAX_LFQ_BITS} latent_channels at most, not {self.latent_channels}.")
