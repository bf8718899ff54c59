"""The options of coding a clip. Importing this does not import torch."""

from dataclasses import dataclass

from treadle.videotokenizer.networks.config import NetworkConfig

# How far back a stream looks by default: the longest clip that a published model was tuned on.
CONTEXT_FRAMES = 121


@dataclass(frozen=True)
class CodingOptions:
    """How a clip is cut up on its way through the network. `Tokenizer.encode_stream` describes the fields."""

    context_frames: int | None = None
    window: int | None = None
    tile: int | None = None

    def check(self, config: NetworkConfig) -> None:
        """Refuse options that a network with this config cannot follow."""
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} is {value!r}; it takes a whole number of 1 or more.")
        cell = config.spatial_compression
        if self.tile is not None and (self.tile % cell or self.tile < 2 * cell):
            raise ValueError(f"tile is {self.tile}; this model needs a multiple of {cell} pixels, {2 * cell} or more.")
