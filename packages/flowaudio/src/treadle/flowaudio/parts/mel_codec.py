"""The codec that needs no weights."""

from functools import cached_property

import torch
from torch import Tensor

from treadle.flowaudio.mel import LogMel
from treadle.flowaudio.parts.base import Codec, Posterior


class MelCodec(Codec):
    """A latent is two log-mel frames side by side, and fast Griffin-Lim turns them back into sound."""

    @property
    def identity(self) -> str:
        return f"mel:{self.sample_rate}:{self.config.bands}"

    @property
    def latent_dim(self) -> int:
        return 2 * self.config.bands

    @cached_property
    def _mel(self) -> LogMel:
        return LogMel(self.sample_rate, bands=self.config.bands).to(self.device)

    def encode(self, wave: Tensor) -> Posterior:
        mean = self._mel(wave.to(self.device)).transpose(1, 2).reshape(len(wave), -1, self.latent_dim)
        return Posterior(mean, torch.zeros_like(mean))

    def decode(self, latents: Tensor) -> Tensor:
        return self._mel.invert(latents.to(self.device).reshape(len(latents), -1, self.config.bands).transpose(1, 2))
