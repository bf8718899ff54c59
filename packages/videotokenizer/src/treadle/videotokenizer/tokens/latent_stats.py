"""The statistics that a generator normalises latents with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LatentStats:
    """Each latent channel's mean and standard deviation over some data, for a diffusion model to normalise with."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
