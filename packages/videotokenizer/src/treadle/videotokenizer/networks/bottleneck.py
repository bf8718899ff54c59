"""The bottleneck between encoder and decoder: nothing, a VAE's sampling, or a quantizer.

Tensors here are channels-first, as in the network's interface. Quantizers take them channels-last.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from treadle.videotokenizer.networks.interface import Network, StreamState


class Reconstruction(NamedTuple):
    """The result of a pass through the whole model. For an input without a frame axis, no field has one.

    Attributes:
        video: The decoded pixels, shaped as the input and not clamped.
        latents: (batch, channels, frames', height', width'), before any sampling or quantizer. A VAE's mean.
        codes: What the decoder was given: `latents`, a VAE's sample, or the quantized latents.
        indices: int32 (batch, frames', height', width'), for a discrete model. Residual FSQ has stages at axis 1.
        kl: (batch, 1, frames', height', width'), for a VAE: the KL to a unit Gaussian, summed over channels.
        quantizer_loss: The same shape, for LFQ and VQ, with the weights of its terms applied.
    """

    video: Tensor
    latents: Tensor
    codes: Tensor
    indices: Tensor | None = None
    kl: Tensor | None = None
    quantizer_loss: Tensor | None = None


def reconstruct(network: Network, video: Tensor, latent_mask: Tensor | None, *, sample: bool) -> Reconstruction:
    """Encode and decode a padded clip with gradients. With `sample`, a VAE decodes a sample in place of its mean."""
    latents = codes = network.encode(video).movedim(1, 4)
    indices = kl = loss = None
    if network.config.bottleneck == "vae":
        latents, log_variance = latents.chunk(2, dim=-1)
        log_variance = log_variance.float().clamp(-30, 20)
        kl = (latents.float().square() + log_variance.exp() - 1 - log_variance).sum(-1).unsqueeze(1) / 2
        codes = latents
        if sample:
            codes = latents + (torch.randn_like(log_variance) * (log_variance / 2).exp()).to(latents.dtype)
    elif network.quantizer is not None:
        with torch.autocast(latents.device.type, enabled=False):
            codes, indices = network.quantizer(latents.float())
            loss = network.quantizer.loss(latents.float(), indices, latent_mask)
        codes, indices = codes.to(latents.dtype), _stages_first(indices)
        loss = None if loss is None else loss.unsqueeze(1)
    codes = codes.movedim(4, 1)
    return Reconstruction(network.decode(codes), latents.movedim(4, 1), codes, indices, kl, loss)


def to_latents(network: Network, video: Tensor, stream: StreamState | None = None) -> Tensor:
    """Encode padded pixels, and stop before any quantizer. Of a VAE, return the means."""
    return network.encode(video, stream)[:, : network.config.latent_channels]


def to_tokens(network: Network, latents: Tensor) -> Tensor:
    """Return the quantizer's indices for these latents, or the latents themselves if there is no quantizer."""
    if network.quantizer is None:
        return latents.contiguous()
    with torch.autocast(latents.device.type, enabled=False):
        return _stages_first(network.quantizer(latents.movedim(1, 4).float()).indices)


def to_codes(network: Network, tokens: Tensor) -> Tensor:
    """Return the decoder's input for these tokens."""
    if network.quantizer is None:
        return tokens
    return network.quantizer.to_codes(tokens.movedim(1, 4) if tokens.ndim == 5 else tokens).movedim(4, 1)


def _stages_first(indices: Tensor) -> Tensor:
    """Move residual FSQ's stages to axis 1. Other indices have no such axis."""
    return indices.movedim(4, 1).contiguous() if indices.ndim == 5 else indices
