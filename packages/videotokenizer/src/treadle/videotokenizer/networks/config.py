"""The numbers that describe any network's tokens. Importing this does not import torch."""

import math

CONTINUOUS = ("ae", "vae")
DISCRETE = ("fsq", "residual_fsq", "lfq", "vq")
# How far back a stream looks by default: the longest clip that a published model was tuned on.
CONTEXT_FRAMES = 121


class NetworkConfig:
    """The base of each network's settings: a frozen dataclass with at least these fields, as `Architecture` has."""

    media: str
    bottleneck: str
    spatial_compression: int
    temporal_compression: int
    channels: int
    latent_channels: int

    @property
    def is_video(self) -> bool:
        return self.media == "video"

    @property
    def is_discrete(self) -> bool:
        return self.bottleneck in DISCRETE

    @property
    def frames_per_token(self) -> int:
        """The frames that one latent frame holds: `temporal_compression`, or 1 for an image model."""
        return self.temporal_compression if self.is_video else 1

    @property
    def vocabulary_size(self) -> int | None:
        """How many values an index can take (per stage, for residual FSQ). None for a continuous model."""
        return None

    def latent_frames(self, frames: int) -> int:
        """Return how many latent frames code a clip: one for its first frame, then one per `frames_per_token`."""
        return 1 + math.ceil((frames - 1) / self.frames_per_token)

    def token_shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        """Return the shape of a clip's tokens, without the batch axis."""
        grid = (self.latent_frames(frames), *(math.ceil(side / self.spatial_compression) for side in (height, width)))
        return grid if self.is_discrete else (self.latent_channels, *grid)
