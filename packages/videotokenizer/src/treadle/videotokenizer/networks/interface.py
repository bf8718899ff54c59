"""The interface between a network and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from treadle.videotokenizer.networks.config import CONTINUOUS, NetworkConfig
from treadle.videotokenizer.networks.posterior import LOG_VARIANCE_RANGE
from treadle.videotokenizer.networks.quantizers import Quantizer

Half = Literal["encoder", "decoder"]
HALVES: tuple[Half, ...] = ("encoder", "decoder")


@dataclass
class StreamState:
    """What a `Network` remembers of one video between the chunks of a stream.

    The `Tokenizer` creates one for each stream, and passes it to `Network.encode` or `Network.decode` with every chunk.
    Keep all such state here and none on your modules, so that several streams can share one model.

    Attributes:
        context: How many latent frames attention over time may see, including the current one. None means all.
        started: False for the chunk that begins with the video's first frame, and True after it. The `Tokenizer` sets
            it.
        past: The tensors that each layer keeps for the next chunk, such as a causal convolution's last input frames.
            Use the layer itself as the key.
    """

    context: int | None = None
    started: bool = False
    past: dict[nn.Module, Tensor] = field(default_factory=dict)


def is_first_chunk(stream: StreamState | None) -> bool:
    """Return whether the input begins with the clip's first frame. A whole clip, which has no stream, does."""
    return stream is None or not stream.started


class Reconstruction(NamedTuple):
    """The result of calling a `Tokenizer`: the decoded pixels, and what the losses need.

    For a batch of images, no field has a frame axis.

    Attributes:
        video: The decoded pixels, with the input's shape. They are not clamped.
        latents: The encoder's output before any sampling or quantizer, with the shape (batch, channels, latent frames,
            rows, columns). For a VAE this is the mean.
        codes: The decoder's input: `latents`, a VAE's sample, or the quantized latents.
        indices: A discrete model's int32 indices, with the shape (batch, latent frames, rows, columns). Residual FSQ
            adds its stages as axis 1. None for a continuous model.
        kl: A VAE's KL divergence from a unit Gaussian, summed over channels, with the shape (batch, 1, latent frames,
            rows, columns). None for other models.
        quantizer_loss: The weighted sum of LFQ's or VQ's loss terms, with the same shape as `kl`. None for other
            models.
    """

    video: Tensor
    latents: Tensor
    codes: Tensor
    indices: Tensor | None = None
    kl: Tensor | None = None
    quantizer_loss: Tensor | None = None


class Network(nn.Module, ABC):
    """The base class of the causal autoencoder inside a `Tokenizer`. Subclass it to bring your own network.

    Declare the subclass as `class MyNetwork(Network, config=MyConfig)`, where `MyConfig` is your `NetworkConfig`.
    `Tokenizer(MyConfig())` then builds the network by calling `MyNetwork(config)`.

    Put every parameter and buffer into two child modules called `encoder` and `decoder`, and implement `encode` and
    `decode`. The `Tokenizer` checks and pads the input, regroups a stream's chunks, cuts windows and tiles, and samples
    a VAE's posterior.

    Args:
        config: The network's settings. They are kept as `self.config`.
    """

    # The names of the children that each half needs. A quantizer belongs to both, and is not listed. A `Tokenizer`
    # takes the children as its own, so their names begin the keys, and their order is that of an optimizer's state.
    _halves: ClassVar[Mapping[Half, tuple[str, ...]]] = {"encoder": ("encoder",), "decoder": ("decoder",)}
    _block_type: ClassVar[type[nn.Module] | None] = None  # The kind of module that FSDP shards one at a time.
    _attends_over_time: ClassVar[bool] = False  # Whether a stream's `context` means anything to it.
    # Coding without gradients takes this many pixels at a time, or one latent frame. None is each chunk as it comes.
    _pass_pixels: ClassVar[int | None] = None

    def __init_subclass__(cls, *, config: type[NetworkConfig] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if config is None:
            return
        if not (isinstance(config, type) and NetworkConfig in config.__mro__[1:]):
            raise TypeError(f"config is {config!r}; it takes your subclass of NetworkConfig.")
        # A class of the same name is the same network, defined again as in a notebook.
        if (other := vars(config).get("_custom_network", cls)).__qualname__ != cls.__qualname__:
            raise TypeError(f"{config.__name__} is the config of {other.__name__}. Give {cls.__name__} one of its own.")
        config._custom_network = cls

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.quantizer: Quantizer | None = None  # The bottleneck of a discrete network.

    @abstractmethod
    def encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        """Map pixels to latents. No latent frame may depend on later frames.

        A video's first frame becomes one latent frame, and so does each further group of `config.frames_per_token`
        frames. The chunks of a stream must give the same latents as the whole video.

        Args:
            video: (batch, 3, frames, height, width) in [-1, 1]. Height and width are multiples of the spatial
                compression. A whole video or a stream's first chunk has the first frame and any number of whole groups.
                A later chunk has whole groups only.
            stream: The state of the stream that `video` is the next chunk of, or None for a whole video. An image model
                always gets None.

        Returns:
            (batch, `config.latent_channels`, latent frames, rows, columns). A VAE returns twice as many channels: the
            means, then the log variances.
        """

    @abstractmethod
    def decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        """Map latents to pixels. No frame may depend on later latent frames.

        A video's first latent frame becomes one frame, and each further one becomes `config.frames_per_token` frames.

        Args:
            codes: (batch, `config.latent_channels`, latent frames, rows, columns).
            stream: The state of the stream that `codes` is the next chunk of, or None for a whole video.

        Returns:
            Pixels with the shape (batch, 3, frames, height, width).
        """

    def checkpoint_activations(self, enabled: bool) -> None:
        """Turn activation checkpointing on or off. Override this to support `Tokenizer.checkpoint_activations`.

        Raises:
            ValueError: If `enabled` is true and the subclass does not override this method.
        """
        if enabled:
            raise ValueError(f"{type(self).__name__} does not implement checkpoint_activations. Leave it off.")

    def _check_contract(self) -> None:
        """Refuse a network that a `Tokenizer` would code wrongly with, or would lose weights of."""
        name, config = type(self).__name__, self.config
        for key in ("spatial_compression", "temporal_compression", "latent_channels"):
            if not isinstance(value := getattr(config, key, None), int) or value < 1:
                raise ValueError(f"{type(config).__name__}.{key} is {value!r}; it takes a whole number of 1 or more.")
        if config.media not in ("video", "image"):
            raise ValueError(f"media is {config.media!r}; choose video or image.")
        if self.quantizer is None and config.bottleneck not in CONTINUOUS:
            raise ValueError(f"bottleneck is {config.bottleneck!r}; a custom network takes ae or vae.")
        for half in HALVES:
            if not any(key.startswith(f"{half}.") for key, _ in self.named_parameters(remove_duplicate=False)):
                raise ValueError(f"{name} needs a child module called {half}, with at least one parameter.")
        for key, _ in (*self.named_parameters(), *self.named_buffers()):
            if not key.startswith(self._key_prefixes()):
                raise ValueError(f"{name} holds {key} outside its encoder and decoder. Move it into one of them.")

    def _fingerprint_settings(self) -> list[int | str]:
        """Return the settings that change the tokens but no weight's shape. Token files store a hash of them."""
        config = self.config
        settings: list[int | str] = [config.bottleneck, config.spatial_compression, config.frames_per_token]
        if config._custom_network is not None:  # Any of its fields may matter. Other objects have no lasting text.
            fields = sorted(vars(config).items())
            settings += [f"{key}={value!r}" for key, value in fields if isinstance(value, int | float | str | tuple)]
        return settings

    @classmethod
    def _key_prefixes(cls, half: Half | None = None) -> tuple[str, ...]:
        """Return how the keys of one half begin, or those of both."""
        children = [child for each in HALVES if half in (None, each) for child in cls._halves[each]]
        return tuple(f"{child}." for child in (*children, "quantizer"))

    def _encode(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        """Call `encode`, and check a custom network's result. Later crops would hide a wrong shape."""
        config, latents = self.config, self.encode(video, stream)
        if self._needs_shape_checks():
            batch, _, frames, height, width = video.shape
            channels = config.latent_channels * (2 if config.bottleneck == "vae" else 1)
            count = config.latent_frames(frames) if is_first_chunk(stream) else frames // config.frames_per_token
            grid = height // config.spatial_compression, width // config.spatial_compression
            self._check_shape("encode", video, latents, (batch, channels, count, *grid))
        return latents

    def _decode(self, codes: Tensor, stream: StreamState | None = None) -> Tensor:
        """Call `decode`, and check a custom network's result."""
        config, video = self.config, self.decode(codes, stream)
        if self._needs_shape_checks():
            batch, _, count, rows, columns = codes.shape
            step, cell = config.frames_per_token, config.spatial_compression
            frames = 1 + (count - 1) * step if is_first_chunk(stream) else count * step
            self._check_shape("decode", codes, video, (batch, 3, frames, rows * cell, columns * cell))
        return video

    def _needs_shape_checks(self) -> bool:
        """Return whether this is a custom network. A trace would warn of each comparison of sizes, so it has none."""
        return self.config._custom_network is not None and not torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call,unused-ignore]

    def _check_shape(self, method: str, given: Tensor, result: Tensor, expected: tuple[int, ...]) -> None:
        if result.shape != expected:
            raise ValueError(
                f"{type(self).__name__}.{method} turned the shape {tuple(given.shape)} into {tuple(result.shape)}, but "
                f"its config needs {expected}. Only a video's first frame has a latent frame of its own."
            )

    def _reconstruct(self, video: Tensor, latent_mask: Tensor | None) -> Reconstruction:
        """Encode and decode a padded clip with gradients. In training mode a VAE decodes a sample, not its mean."""
        latents = codes = self._encode(video).movedim(1, 4)  # Quantizers take channels last.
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
        return Reconstruction(self._decode(codes), latents.movedim(4, 1), codes, indices, kl, loss)

    def _to_latents(self, video: Tensor, stream: StreamState | None = None) -> Tensor:
        """Return the latents of padded pixels, before any quantizer. A VAE's are its means."""
        return self._encode(video, stream)[:, : self.config.latent_channels]

    def _to_tokens(self, latents: Tensor) -> Tensor:
        """Return the quantizer's indices for these latents, or the latents themselves if there is no quantizer."""
        if self.quantizer is None:
            return latents.contiguous()
        with torch.autocast(latents.device.type, enabled=False):
            return _stages_first(self.quantizer(latents.movedim(1, 4).float()).indices)

    def _to_codes(self, tokens: Tensor) -> Tensor:
        """Return the decoder's input for these tokens."""
        if self.quantizer is None:
            return tokens
        return self.quantizer.to_codes(tokens.movedim(1, 4) if tokens.ndim == 5 else tokens).movedim(4, 1)


def _stages_first(indices: Tensor) -> Tensor:
    """Move residual FSQ's stages to axis 1. Other indices have no such axis."""
    return indices.movedim(4, 1).contiguous() if indices.ndim == 5 else indices
