"""The statistics of a model's latents, and normalising by them. Importing this does not import torch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pvariance
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Rows = tuple[tuple[float, ...], ...]  # For each channel, a value for each latent frame.


@dataclass(frozen=True)
class LatentStats:
    """The mean and standard deviation of each latent channel, for normalising the latents that a generator learns.

    The statistics of a Cosmos pipeline differ by latent frame. They also have `frame_mean` and `frame_std`, with a row
    for each channel, and normalising uses these instead. Frames past the end of a row use its last value.

    Attributes:
        mean: The mean of each channel.
        std: The standard deviation of each channel.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std, default=0) < 0:
            raise ValueError(f"Latent statistics must be finite, and std not negative: {self}.")

    def normalize(self, latents: Tensor, *, first_frame: int = 0) -> Tensor:
        """Return `(latents − mean) / std`. A channel whose `std` is 0 is only shifted.

        Args:
            latents: (batch, channels, latent frames, rows, columns), or (batch, channels, rows, columns) for images. A
                single clip needs a batch axis too.
            first_frame: For a chunk of a stream, the number of latent frames before it. It matters only for statistics
                that differ by frame.
        """
        mean, std = self._like(latents, first_frame)
        return ((latents - mean) / std).to(latents.dtype)

    def denormalize(self, latents: Tensor, *, first_frame: int = 0) -> Tensor:
        """Return `latents * std + mean`, which undoes `normalize`. The arguments are the same."""
        mean, std = self._like(latents, first_frame)
        return (latents * std + mean).to(latents.dtype)

    def _like(self, latents: Tensor, first_frame: int) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation, in float32 or better, shaped to broadcast over these latents."""
        self._check(latents, first_frame)
        frames = range(first_frame, first_frame + (latents.shape[2] if latents.ndim == 5 else 1))
        like = latents if latents.element_size() >= 4 else latents.new_empty(0).float()

        mean, std = (
            like.new_tensor([[row[min(frame, len(row) - 1)] for frame in frames] for row in rows])
            for rows in rows_of(self)
        )
        shape = (len(self.mean), len(frames), *[1] * (latents.ndim - 3))
        return mean.view(shape), std.masked_fill(std == 0, 1).view(shape)

    def _check(self, latents: Tensor, first_frame: int) -> None:
        channels, shape = len(self.mean), tuple(latents.shape)
        if not latents.is_floating_point():
            raise ValueError(f"Only latents can be normalised, and these are indices ({latents.dtype}).")
        if len(shape) not in (4, 5) or shape[1] != channels:
            raise ValueError(
                f"Latents must be (batch, {channels}, frames, height, width) or (batch, {channels}, height, width), "
                f"not {shape}. One clip needs a batch axis: latents[None]."
            )
        if first_frame < 0:
            raise ValueError(f"first_frame is {first_frame}; it counts latent frames from 0.")
        if len(shape) == 4 and shape[0] == channels > 1:
            warnings.warn(
                f"Latents of shape {shape} are taken as {channels} stills. If they are one clip, pass latents[None].",
                stacklevel=4,
            )


@dataclass(frozen=True)
class StatsByFrame(LatentStats):
    """Statistics that differ from one latent frame to the next, as those of Cosmos's pipelines do.

    Normalising uses `frame_mean` and `frame_std`, and their last values for any later frame. `mean` and `std` are over
    all their frames.
    """

    frame_mean: Rows = field(repr=False)
    frame_std: Rows = field(repr=False)


def rows_of(stats: LatentStats) -> tuple[Rows, Rows]:
    """Return the means and the deviations by channel and frame. A row of one value holds for every frame."""
    if isinstance(stats, StatsByFrame):
        return stats.frame_mean, stats.frame_std
    return tuple(zip(stats.mean)), tuple(zip(stats.std))


def from_rows(means: Sequence[Sequence[float]], stds: Sequence[Sequence[float]]) -> LatentStats:
    """Take back what `rows_of` gave."""
    lengths = {len(row) for row in (*means, *stds)}
    if len(means) != len(stds) or len(lengths) != 1 or any(value < 0 for row in stds for value in row):
        raise ValueError("Latent statistics need a mean, and a std of 0 or more, for each channel and frame.")
    if lengths == {1}:
        return LatentStats(tuple(row[0] for row in means), tuple(row[0] for row in stds))
    # The variance over all frames is the mean variance within a frame, plus that between the frames' means.
    variances = (fmean(x * x for x in std) + pvariance(mean) for mean, std in zip(means, stds, strict=True))
    rows = (tuple(tuple(map(float, row)) for row in table) for table in (means, stds))
    return StatsByFrame(tuple(map(fmean, means)), tuple(map(math.sqrt, variances)), *rows)
