"""The numbers that describe any network's tokens. Importing this does not import torch."""

import math
from typing import Any, ClassVar

CONTINUOUS = ("ae", "vae")
DISCRETE = ("fsq", "residual_fsq", "lfq", "vq")
# How far back a stream looks by default: the longest clip that a published model was tuned on.
CONTEXT_FRAMES = 121


class NetworkConfig:
    """The base class of a network's settings, and the type of `Tokenizer.config`.

    `Architecture` and `WanArchitecture` derive from it. For your own `Network`, subclass it as a frozen dataclass that
    has the fields `spatial_compression`, `temporal_compression` and `latent_channels`, and any others that you need.

    Attributes:
        media: "video", the default, or "image" for a network that encodes every frame separately.
        bottleneck: "ae", the default, for plain latents, or "vae" for a Gaussian posterior. An `Architecture` also
            takes the discrete bottlenecks.
        spatial_compression: How many pixels one token covers, along the height and along the width.
        temporal_compression: How many frames each latent frame after the first one covers. An image model ignores it.
        latent_channels: The number of channels of a latent.
    """

    media: str = "video"
    bottleneck: str = "ae"
    spatial_compression: int
    temporal_compression: int
    latent_channels: int
    # The subclass of `Network` that named this class as its `config=`. The built-in networks do not use it.
    _custom_network: ClassVar[Any] = None

    @property
    def is_video(self) -> bool:
        """Whether the network compresses time. An image model encodes every frame separately."""
        return self.media == "video"

    @property
    def is_discrete(self) -> bool:
        """Whether the tokens are integer indices rather than floating-point latents."""
        return self.bottleneck in DISCRETE

    @property
    def frames_per_token(self) -> int:
        """How many frames a latent frame covers: `temporal_compression`, or 1 for an image model."""
        return self.temporal_compression if self.is_video else 1

    @property
    def vocabulary_size(self) -> int | None:
        """How many values an index can take, in each stage for residual FSQ. None for a continuous model."""
        return None

    def latent_frames(self, frames: int) -> int:
        """Return how many latent frames a clip of `frames` frames has: `1 + ceil((frames − 1) / frames_per_token)`."""
        return 1 + math.ceil((frames - 1) / self.frames_per_token)

    def token_shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        """Return the shape of the tokens of a clip of this size, without the batch axis."""
        grid = (self.latent_frames(frames), *(math.ceil(side / self.spatial_compression) for side in (height, width)))
        return grid if self.is_discrete else (self.latent_channels, *grid)
