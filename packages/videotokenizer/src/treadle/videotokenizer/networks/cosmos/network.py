"""Encoder, bottleneck and decoder as one module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle.videotokenizer.networks.cosmos.architecture import Architecture
from treadle.videotokenizer.networks.cosmos.halves import Coder, Decoder, Encoder
from treadle.videotokenizer.networks.cosmos.layers import Layers
from treadle.videotokenizer.networks.quantizers import build_quantizer
from treadle.videotokenizer.networks.stream import Stream


class Reconstruction(NamedTuple):
    """A pass through the whole model. For an input without a frame axis, no field has one.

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


def pad_clip(video: Tensor, *, space: int, frames: int) -> Tensor:
    """Repeat the last row and column up to multiples of `space`, and the last frame up to `frames` frames."""
    for dim, size in ((4, -video.shape[4] % space), (3, -video.shape[3] % space), (2, frames - video.shape[2])):
        if size:
            edge = video.narrow(dim, -1, 1)
            video = torch.cat([video, edge.expand([size if axis == dim else -1 for axis in range(5)])], dim)
    return video


class Autoencoder(nn.Module):
    """A Cosmos tokenizer's network. `Tokenizer` adds checks, streaming and files to it."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        layers = Layers(video=config.is_video, groups=config.num_groups)
        moments = 2 if config.bottleneck == "vae" else 1
        self.encoder = Encoder(config, moments * config.z_channels, layers)
        self.quant_conv = layers.pointwise(moments * config.z_channels, moments * config.latent_channels)
        self.quantizer = build_quantizer(config)
        self.post_quant_conv = layers.pointwise(config.latent_channels, config.z_channels)
        self.decoder = Decoder(config, layers)

    def checkpoint_activations(self, enabled: bool = True) -> None:
        """Recompute each block in the backward pass, in place of keeping its activations."""
        for coder in self.children():
            if isinstance(coder, Coder):
                coder.checkpoint_activations = enabled

    def forward(self, video: Tensor, *, latent_mask: Tensor | None = None) -> Reconstruction:
        """Encode and decode with gradients. A VAE samples in training mode, and uses its mean otherwise.

        Args:
            video: (batch, 3, frames, height, width) or (batch, 3, height, width) in [-1, 1], of any size.
            latent_mask: How much each latent position counts in LFQ's statistics over the batch, shaped as
                `quantizer_loss`. The caller masks the loss maps themselves.
        """
        if video.ndim == 4:
            clip = self._reconstruct(video.unsqueeze(2), latent_mask)
            return Reconstruction._make(None if field is None else field.squeeze(-3) for field in clip)
        return self._reconstruct(video, latent_mask)

    def _reconstruct(self, video: Tensor, latent_mask: Tensor | None) -> Reconstruction:
        latents = codes = self.quant_conv(self.encoder(self._padded(video)))
        indices = kl = loss = None
        if self.config.bottleneck == "vae":
            latents, log_variance = latents.chunk(2, dim=-1)
            log_variance = log_variance.float().clamp(-30, 20)
            kl = (latents.float().square() + log_variance.exp() - 1 - log_variance).sum(-1) / 2
            codes = latents
            if self.training:
                codes = latents + (torch.randn_like(log_variance) * (log_variance / 2).exp()).to(latents.dtype)
        elif self.quantizer is not None:
            with torch.autocast(latents.device.type, enabled=False):
                codes, indices = self.quantizer(latents.float())
                loss = self.quantizer.loss(latents.float(), indices, latent_mask)
            codes = codes.to(latents.dtype)
        frames, height, width = video.shape[2:]
        return Reconstruction(
            video=self.decoder(self.post_quant_conv(codes))[:, :, :frames, :height, :width],
            latents=latents.movedim(4, 1),
            codes=codes.movedim(4, 1),
            indices=None if indices is None else _channels_first(indices),
            kl=None if kl is None else kl.unsqueeze(1),
            quantizer_loss=None if loss is None else loss.unsqueeze(1),
        )

    def _padded(self, video: Tensor) -> Tensor:
        frames = 1 + (self.config.latent_frames(video.shape[2]) - 1) * self.config.frames_per_token
        return pad_clip(video, space=self.config.spatial_compression, frames=frames)

    def _to_latents(self, video: Tensor, stream: Stream | None = None) -> Tensor:
        """Padded pixels to channels-first latents, before any quantizer."""
        latents: Tensor = self.quant_conv(self.encoder(video, stream))
        return latents[..., : self.config.latent_channels].movedim(4, 1)

    def _to_tokens(self, latents: Tensor) -> Tensor:
        if self.quantizer is None:
            return latents.contiguous()
        with torch.autocast(latents.device.type, enabled=False):
            return _channels_first(self.quantizer(latents.movedim(1, 4).float()).indices)

    def _to_codes(self, tokens: Tensor) -> Tensor:
        """Tokens to the channels-first input of the decoder."""
        if self.quantizer is None:
            return tokens
        return self.quantizer.to_codes(tokens.movedim(1, 4) if tokens.ndim == 5 else tokens).movedim(4, 1)

    def _to_pixels(self, codes: Tensor, stream: Stream | None = None) -> Tensor:
        pixels: Tensor = self.decoder(self.post_quant_conv(codes.movedim(1, 4)), stream)
        return pixels


def _channels_first(indices: Tensor) -> Tensor:
    """Move residual FSQ's stages to axis 1. Other indices have no such axis."""
    return indices.movedim(4, 1).contiguous() if indices.ndim == 5 else indices
