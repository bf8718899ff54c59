"""The interface between a network and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from treadle.videotokenizer.networks.config import NetworkConfig
from treadle.videotokenizer.networks.posterior import LOG_VARIANCE_RANGE
from treadle.videotokenizer.networks.quantizers import Quantizer

Half = Literal["encoder", "decoder"]
HALVES: tuple[Half, ...] = ("encoder", "decoder")


@dataclass
class StreamState:
    """The state of one clip on its way through an encoder or a decoder. Layers hold none, so streams share a model."""

    # How many latent frames attention over time sees, the current one included. None is all of them.
    context: int | None = None
    started: bool = False  # Whether a chunk has gone through. The network's caller sets it.
    # The frames that each layer has kept for the next chunk.
    past: dict[nn.Module, Tensor] = field(default_factory=dict)


def is_first_chunk(stream: StreamState | None) -> bool:
    """Return whether the input begins with the clip's first frame. A whole clip, which has no stream, does."""
    return stream is None or not stream.started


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


class Network(nn.Module, ABC):
    """A causal autoencoder, built from its config alone. It codes a clip's first frame alone, and the rest in groups.

    A `Tokenizer` takes the network's children as its own. So they hold every weight and buffer, their names begin the
    keys, and their order is that of an optimizer's state. Two are called `encoder` and `decoder`: those are compiled.
    A subclass writes the abstract methods. The bottleneck between them, in coding and in training, is done here.
    """

    # The names of the children that each half needs. A quantizer belongs to both, and is not listed.
    halves: ClassVar[Mapping[Half, tuple[str, ...]]]
    block_type: ClassVar[type[nn.Module]]  # The kind of module that FSDP shards one at a time.
    attends_over_time: ClassVar[bool] = True  # Whether a stream's `context` means anything to it.
    # Coding without gradients takes this many pixels at a time, or one latent frame. None is each chunk as it comes.
    pass_pixels: ClassVar[int | None] = None
    quantizer: Quantizer | None  # The bottleneck of a discrete network.

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        """Map pixels (batch, 3, frames, height, width) to latents (batch, channels, frames', height', width').

        The pixels fill whole tokens. They are a whole clip, or with `stream` its next chunk. The latents have not
        passed the bottleneck: a VAE gives its means, then as many channels of log variances.
        """

    @abstractmethod
    def decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        """Map latents that have passed the bottleneck back to pixels. The shapes and `stream` are as in `encode`."""

    @abstractmethod
    def checkpoint_activations(self, enabled: bool) -> None:
        """Recompute each block in the backward pass, in place of keeping its activations."""

    def fingerprint_settings(self) -> list[int | str]:
        """Return the settings that change the tokens but no weight's shape. Token files store a hash of them."""
        return [self.config.bottleneck, self.config.spatial_compression, self.config.frames_per_token]

    def fit_linear_start(self, video: Tensor) -> None:
        """Set the weights of a new network to a linear codec, fitted to a batch of clips that fill whole tokens."""
        raise ValueError("This network has no linear start. Set init=random.")

    @classmethod
    def key_prefixes(cls, half: Half | None = None) -> tuple[str, ...]:
        """Return how the keys of one half begin, or those of both."""
        children = [child for each in HALVES if half in (None, each) for child in cls.halves[each]]
        return tuple(f"{child}." for child in (*children, "quantizer"))

    def reconstruct(self, video: Tensor, latent_mask: Tensor | None) -> Reconstruction:
        """Encode and decode a padded clip with gradients. In training mode a VAE decodes a sample, not its mean."""
        latents = codes = self.encode(video).movedim(1, 4)  # Quantizers take channels last.
        indices = kl = loss = None
        if self.config.bottleneck == "vae":
            latents, log_variance = latents.chunk(2, dim=-1)
            log_variance = log_variance.float().clamp(*LOG_VARIANCE_RANGE)
            kl = (latents.float().square() + log_variance.exp() - 1 - log_variance).sum(-1).unsqueeze(1) / 2
            codes = latents
            if self.training:
                codes = latents + (torch.randn_like(log_variance) * (log_variance / 2).exp()).to(latents.dtype)
        elif self.quantizer is not None:
            with torch.autocast(latents.device.type, enabled=False):
                codes, indices = self.quantizer(latents.float())
                loss = self.quantizer.loss(latents.float(), indices, latent_mask)
            codes, indices = codes.to(latents.dtype), _stages_first(indices)
            loss = None if loss is None else loss.unsqueeze(1)
        codes = codes.movedim(4, 1)
        return Reconstruction(self.decode(codes), latents.movedim(4, 1), codes, indices, kl, loss)

    def to_latents(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        """Return the latents of padded pixels, before any quantizer. A VAE's are its means."""
        return self.encode(video, stream)[:, : self.config.latent_channels]

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Return the quantizer's indices for these latents, or the latents themselves if there is no quantizer."""
        if self.quantizer is None:
            return latents.contiguous()
        with torch.autocast(latents.device.type, enabled=False):
            return _stages_first(self.quantizer(latents.movedim(1, 4).float()).indices)

    def to_codes(self, tokens: Tensor) -> Tensor:
        """Return the decoder's input for these tokens."""
        if self.quantizer is None:
            return tokens
        return self.quantizer.to_codes(tokens.movedim(1, 4) if tokens.ndim == 5 else tokens).movedim(4, 1)


def _stages_first(indices: Tensor) -> Tensor:
    """Move residual FSQ's stages to axis 1. Other indices have no such axis."""
    return indices.movedim(4, 1).contiguous() if indices.ndim == 5 else indices
