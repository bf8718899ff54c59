"""The settings of a Wan network. Importing this does not import torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.videotokenizer.networks.config import NetworkConfig

# Far past any network that can be trained. Beyond them, building one would hang before memory ran out.
_MAXIMA = {"num_res_blocks": 64, "patch_size": 16, "channels_mult": 1024}
_MAX_CHANNELS = 2**16
_MAX_LEVELS = 12


@dataclass(frozen=True)
class WanArchitecture(NetworkConfig):
    """The settings of a Wan VAE. The defaults are those of Wan 2.1.

    A Wan VAE is always a video model with the bottleneck `vae`. Its compression follows from the settings.

    Args:
        channels: The base width of the encoder. Wan 2.2 has 160.
        decoder_channels: The base width of the decoder. Wan 2.2 has 256.
        channels_mult: The width of each level, in multiples of the base width. Every level but the last halves the
            height and width.
        halves_time: For each level but the last, whether it also halves the frames.
        num_res_blocks: The number of residual blocks in each level of the encoder. A level of the decoder has one more.
        latent_channels: The number of channels of a latent. Wan 2.2 has 48.
        patch_size: The side of the squares of pixels that are folded into channels before the first layer. Wan 2.2 has
            2.
        level_shortcuts: Add a shortcut without weights around each level, as Wan 2.2 does.
    """

    channels: int = 96
    decoder_channels: int = 96
    channels_mult: tuple[int, ...] = (1, 2, 4, 4)
    halves_time: tuple[bool, ...] = (False, True, True)
    num_res_blocks: int = 2
    latent_channels: int = 16
    patch_size: int = 1
    level_shortcuts: bool = False

    media = "video"
    bottleneck = "vae"

    if not TYPE_CHECKING:  # To a type checker they are the base's fields.

        @property
        def spatial_compression(self) -> int:
            """How many pixels one token covers, along the height and along the width."""
            return self.patch_size * 2 ** len(self.halves_time)

        @property
        def temporal_compression(self) -> int:
            """How many frames each latent frame after the first one covers."""
            return 2 ** sum(self.halves_time)

    def __post_init__(self) -> None:
        for name in ("channels_mult", "halves_time"):  # YAML and JSON hand over lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name, value in vars(self).items():
            values = value if isinstance(value, tuple) else (value,)
            if name in ("halves_time", "level_shortcuts"):
                if not all(isinstance(each, bool) for each in values):
                    raise ValueError(f"{name} is {value!r}; it takes true or false.")
            elif not all(isinstance(each, int) and 1 <= each <= _MAXIMA.get(name, _MAX_CHANNELS) for each in values):
                highest = _MAXIMA.get(name, _MAX_CHANNELS)
                raise ValueError(f"{name} is {value!r}; it takes whole numbers from 1 to {highest}.")
        if not 1 <= (levels := len(self.channels_mult)) <= _MAX_LEVELS:
            raise ValueError(f"channels_mult has {levels} entries; it takes from 1 to {_MAX_LEVELS}.")
        if len(self.halves_time) != levels - 1:
            raise ValueError(f"halves_time has {len(self.halves_time)} entries, but {levels} levels need {levels - 1}.")
