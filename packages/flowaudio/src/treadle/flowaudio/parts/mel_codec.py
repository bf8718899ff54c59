"""The codec that needs no weights."""

import math
from functools import cached_property

import torch
from torch import Tensor

from treadle.flowaudio.parts.interfaces import Codec, Posterior

# About 70 dB under full-scale noise. With the front end's own floor, digital silence would be an outlier.
_FLOOR = 2e-4


class MelCodec(Codec):
    """A codec whose latent is the first cosine coefficients of two log-mel frames. Griffin-Lim restores the sound.

    Three quarters of the channels describe the sum of the two frames, and the rest their difference.
    With as many channels as two frames have bands, the log-mel is kept whole.
    """

    default_guidance = 1.5  # Guidance extrapolates, and in log-mel that multiplies the level.

    @property
    def identity(self) -> str:
        return f"mel:{self.sample_rate}:{self.config.channels}"

    @property
    def latent_dim(self) -> int:
        return self.config.channels

    @cached_property
    def _basis(self) -> Tensor:
        """The transform: (channels, 2 · bands) orthonormal rows, in float64 so that autocast and TF32 leave it be."""
        bands = self._mel.bands
        index = torch.arange(bands, dtype=torch.float64)
        cosines = torch.cos(math.pi / bands * index[:, None] * (index + 0.5))
        differences = max(self.latent_dim // 4, self.latent_dim - bands)
        summed, differenced = cosines[: self.latent_dim - differences], cosines[:differences]
        basis = torch.cat([torch.cat([summed, summed], dim=1), torch.cat([differenced, -differenced], dim=1)])
        return basis.div(basis.square().sum(1, keepdim=True).sqrt())

    def encode(self, wave: Tensor) -> Posterior:
        mel = self._mel(wave.to(self.device)).clamp(min=math.log(_FLOOR) / self._mel.log_base)
        pairs = mel.transpose(1, 2).reshape(len(wave), -1, 2 * self._mel.bands)
        mean = (pairs.cpu().double() @ self._basis.T).float().to(self.device)
        return Posterior(mean, torch.zeros_like(mean))

    def decode(self, latents: Tensor) -> Tensor:
        pairs = (latents.cpu().double() @ self._basis).float().to(self.device)
        return self._mel.invert(pairs.reshape(len(latents), -1, self._mel.bands).transpose(1, 2))
