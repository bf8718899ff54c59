"""The tokenizer that users hold."""

import torch
from torch import Tensor

from .networks.autoencoder import Autoencoder


class Tokenizer(Autoencoder):
    """Video or images to tokens and back."""

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        if video.ndim == 4:
            return self.encode(video.unsqueeze(2)).squeeze(-3)
        return self._to_tokens(self._to_latents(self._padded(video)))

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        if tokens.ndim == (3 if self.config.bottleneck in ("fsq", "lfq", "vq") else 4):
            return self.decode(tokens.unsqueeze(-3)).squeeze(2)
        return self._to_pixels(self._to_codes(tokens))
