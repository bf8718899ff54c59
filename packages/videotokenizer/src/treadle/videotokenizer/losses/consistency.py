"""The consistency loss: a frame must come out the same in every window that holds it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.videotokenizer.losses.masks import masked_mean


class OverlappingWindows:
    """Overlapping windows of `frames` frames, `step` apart. They are stacked along the batch, window by window."""

    def __init__(self, clip_frames: int, *, frames: int, step: int) -> None:
        self.frames, self.step, self.count = frames, step, 1 + (clip_frames - frames) // step

    def split(self, clip: Tensor) -> Tensor:
        """Cut (batch, channels, clip frames, ...) into (count · batch, channels, frames, ...)."""
        return torch.cat([clip.narrow(2, index * self.step, self.frames) for index in range(self.count)])

    def average(self, windows: Tensor) -> Tensor:
        """Join the windows of `split` into a clip again, with each frame the mean of its windows."""

        def add_up(stacked: Tensor) -> Tensor:
            shifts = [(index * self.step, (self.count - 1 - index) * self.step) for index in range(self.count)]
            parts = zip(stacked.chunk(self.count), shifts, strict=True)
            return sum((F.pad(part, (0, 0, 0, 0, *shift)) for part, shift in parts), stacked.new_zeros(()))

        return add_up(windows) / add_up(windows.new_ones(self.count, 1, self.frames, 1, 1))

    def loss(self, videos: Tensor, mask: Tensor, latents: Tensor, latent_mask: Tensor, frames_per_token: int) -> Tensor:
        """Return the L1 between neighbouring windows' pixels, plus that between latents that code the same frames.

        All four tensors are stacked as `split` stacks them. Latents code the same frames only in windows that lie a
        multiple of `frames_per_token` apart, and a window's first latent, which codes one frame, matches no other.
        """
        total = self._disagreement(videos, mask, apart=1, shift=self.step)
        apart = frames_per_token // math.gcd(frames_per_token, self.step)
        shift = apart * self.step // frames_per_token
        return total + self._disagreement(latents[:, :, 1:], latent_mask[:, :, 1:], apart=apart, shift=shift)

    def _disagreement(self, values: Tensor, mask: Tensor, *, apart: int, shift: int) -> Tensor:
        if apart >= self.count or shift >= values.shape[2]:
            return mask.new_zeros(())
        offset = apart * len(values) // self.count
        return masked_mean((values[:-offset, :, shift:] - values[offset:, :, :-shift]).abs(), mask[:-offset, :, shift:])
