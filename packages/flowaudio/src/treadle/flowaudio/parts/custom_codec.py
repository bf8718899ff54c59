"""A user's own codec: the public interface, and the part that checks what it returns."""

import re
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from treadle.flowaudio.model_config import CUSTOM_CODEC, CodecConfig, ModelConfig, is_custom
from treadle.flowaudio.parts.interfaces import FrozenCodec, Posterior


class Codec(ABC):
    """The base class for a codec of your own, which turns mono sound into continuous latents and back.

    Set the four attributes, write `encode` and `decode`, and pass an instance as `codec=` to `FlowAudio`,
    `FlowAudio.from_pretrained` or `training.train`. Both methods are called without gradients, with float32 tensors
    on the model's device. Flowaudio never moves, casts, trains or saves the codec's weights.

    A saved model records the four attributes, and loads only if you pass a codec that has the same values. The
    `flowaudio` commands cannot be given a codec, so they refuse such a model.

    Attributes:
        identity: A name for exactly this codec, such as `"my-vae-v2"`, of letters, digits and `._-/@+`. Change it
            whenever the codec's weights or arithmetic change. Flowaudio cannot notice such a change in any other way.
        sample_rate: The rate of the sound, from 8,000 to 192,000 Hz.
        samples_per_latent: How many samples one latent covers. Other libraries call this the hop length.
        channels: How many channels a latent has.
    """

    identity: str
    sample_rate: int
    samples_per_latent: int
    channels: int

    @abstractmethod
    def encode(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        """Turn sound into a Gaussian over latents.

        Args:
            wave: (batch, latents × samples_per_latent) samples, with full scale at ±1.

        Returns:
            The mean and the standard deviation, each (batch, latents, channels). Training samples from this Gaussian,
            so a deterministic codec returns zeros as the deviation. Training normalises each channel itself.
        """

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Turn latents into sound. A long sound arrives in one call, so split it here if memory is short.

        Args:
            latents: (batch, latents, channels), in the units that `encode` returns.

        Returns:
            (batch, latents × samples_per_latent) samples.
        """


def config_of(codec: Codec) -> CodecConfig:
    """Return what configs record of a user's codec. Its kind can never be that of a built-in one."""
    if not isinstance(codec, Codec):
        raise TypeError(f"codec must be an instance of a subclass of treadle.flowaudio.Codec, not {codec!r}.")
    name, identity = type(codec).__name__, getattr(codec, "identity", None)
    if not isinstance(identity, str) or not re.fullmatch(r"[\w./@+-]+", identity):
        raise ValueError(f"{name}.identity must be a name of letters, digits and ._-/@+, not {identity!r}.")
    for key in ("sample_rate", "samples_per_latent", "channels"):
        if type(value := getattr(codec, key, None)) is not int or value < 1:
            raise ValueError(f"{name}.{key} must be an int of at least 1, not {value!r}.")
    return CodecConfig(f"{CUSTOM_CODEC}{identity}:{codec.samples_per_latent}", codec.sample_rate, codec.channels)


def with_codec(config: ModelConfig, codec: Codec | None) -> ModelConfig:
    """Return `config` with the user's codec in place of a built-in one. A custom one stays, to be checked later."""
    return config if codec is None or is_custom(config.codec) else replace(config, codec=config_of(codec))


class CustomCodec(FrozenCodec):
    """A user's `Codec` as a part of a model. It must be the one that `config` records."""

    def __init__(self, config: CodecConfig, codec: Codec | None, *, device: torch.device | str) -> None:
        if codec is None:
            raise ValueError(
                f"This model needs {_in_words(config)}, which no file holds. In Python, pass it as codec= to "
                "FlowAudio, from_pretrained or train. The commands cannot use a custom codec."
            )
        if (given := config_of(codec)) != config:
            raise ValueError(
                f"This model was made for {_in_words(config)}, and cannot use {_in_words(given)}. "
                "Use the codec that it was made for, or train a new model."
            )
        super().__init__(config, device=device)
        self._codec = codec

    @property
    def identity(self) -> str:
        return f"{self.config.kind}:{self.sample_rate}:{self.latent_dim}"

    @property
    def samples_per_latent(self) -> int:
        return self._codec.samples_per_latent

    @property
    def latent_dim(self) -> int:
        return self.config.channels

    @torch.no_grad()
    def encode(self, wave: Tensor) -> Posterior:
        result = self._codec.encode(wave.to(self.device, torch.float32))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"{type(self._codec).__name__}.encode must return a tuple of the mean and the standard deviation. "
                "For a deterministic codec, return latents, torch.zeros_like(latents)."
            )
        shape = (len(wave), wave.shape[1] // self.samples_per_latent, self.latent_dim)
        return Posterior(*(self._checked(each, "encode", "(batch, latents, channels)", shape) for each in result))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        wave = self._codec.decode(latents.to(self.device, torch.float32))
        return self._checked(
            wave, "decode", "(batch, samples)", (len(latents), latents.shape[1] * self.samples_per_latent)
        )

    def _checked(self, result: object, method: str, axes: str, shape: tuple[int, ...]) -> Tensor:
        name = f"{type(self._codec).__name__}.{method}"
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.shape == shape):
            found = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"{name} must return floats of the shape {axes}, here {shape}, but returned {found}.")
        if method == "encode" and not result.isfinite().all():  # A store would keep them.
            raise ValueError(f"{name} returned values that are not finite. Check how it treats silence.")
        return result.to(self.device, torch.float32)


def _in_words(config: CodecConfig) -> str:
    if not is_custom(config):
        return f"the built-in codec {config.kind!r}"
    identity, _, hop = config.kind.removeprefix(CUSTOM_CODEC).rpartition(":")
    sizes = f"sample_rate={config.sample_rate}, samples_per_latent={hop}, channels={config.channels}"
    return f"the custom codec {identity!r} ({sizes})"
