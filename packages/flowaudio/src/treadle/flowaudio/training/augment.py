"""Random changes to a training batch, so that a model of few sounds does not just learn them by heart."""

from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.flowaudio.parts.codecs import BandCodec
from treadle.flowaudio.training.config import AugmentConfig


def augmented(batch: Mapping[str, Tensor], config: AugmentConfig) -> dict[str, Tensor]:
    """Return the batch with each item changed in its own way. A change that is off draws no random numbers."""
    latents, text = batch["mean"], batch["text"]
    count, _, bands = latents.shape

    def up_to(limit: float) -> Tensor:
        return limit * (2 * torch.rand(count, 1, 1, device=latents.device) - 1)

    if config.gain_db or config.tilt_db:
        slope = torch.linspace(-1, 1, bands, device=latents.device)
        decibels = up_to(config.gain_db) + up_to(config.tilt_db) * slope
        latents = latents * 10 ** (decibels / 20 * BandCodec.exponent)
    if config.shift_bands:
        places = (torch.arange(bands, device=latents.device) + up_to(config.shift_bands)).clamp(0, bands - 1)
        below = places.long().clamp(max=bands - 2).expand_as(latents)
        latents = torch.lerp(latents.gather(2, below), latents.gather(2, below + 1), places - below)
    if config.drop_words:
        text = text * (torch.rand(*text.shape[:2], 1, device=text.device) >= config.drop_words)
    return {**batch, "mean": latents, "text": text}
