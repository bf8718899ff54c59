"""The interfaces of the frozen parts around the flow network: a codec, video encoders and a text encoder.

Making a part is free. It reads its weights when it first needs them, so a request pays only for what it uses.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.model_config import CodecConfig, EncoderConfig
from treadle.flowaudio.sound.audio import Audio, without_clipping
from treadle.flowaudio.sound.mel import LogMel

Config = TypeVar("Config", CodecConfig, EncoderConfig)


class FrozenPart(ABC, Generic[Config]):
    """A codec or an encoder. It takes tensors on any device, computes on `device` in `dtype`, and returns float32."""

    def __init__(self, config: Config, *, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32):
        self.config: Config = config
        self.device = torch.device(device)
        self.dtype = dtype

    @property
    @abstractmethod
    def identity(self) -> str:
        """A name that two parts share only if they compute the same features. Feature stores record it."""

    @property
    def local_source(self) -> str | None:
        """The path of the weights that make the features, unless there are none or they come from the hub."""
        source = self._weights_source()
        return source if source and Path(source).expanduser().exists() else None

    @cached_property
    def features_digest(self) -> str:
        """A hash of the weights that make the features. It is the same in every dtype."""
        return self.exact()._features_digest()

    def exact(self) -> Self:
        """Return a part whose `identity` is that of the stored weights. In float16 this one's would be rounded."""
        return type(self)(self.config) if self.dtype == torch.float16 else self

    def _weights_source(self) -> str | None:
        return self.config.source if isinstance(self.config, EncoderConfig) and self.config.kind != "small" else None

    def _features_digest(self) -> str:
        return self.identity.rpartition(":")[2]

    def save(self, folder: Path) -> dict[str, str]:
        """Write any weights under `folder`, and return their paths from there, by the config key that names each."""
        return {}


class Posterior(NamedTuple):
    """The mean and deviation of a Gaussian over latents, each (batch, latents, channels) and not normalised."""

    mean: Tensor
    std: Tensor


class FrozenCodec(FrozenPart[CodecConfig]):
    """Turns mono sound into latents and back. A built-in codec's latent spans two mel frames."""

    default_guidance = 4.5  # MMAudio's.

    @property
    def sample_rate(self) -> int:
        return self.config.sample_rate

    @property
    def samples_per_latent(self) -> int:
        return 512 if self.sample_rate == 16_000 else 1024

    def latent_count(self, duration_s: float) -> int:
        """Return the fewest latents that cover `duration_s`."""
        return math.ceil(round(duration_s * self.sample_rate) / self.samples_per_latent)

    @property
    @abstractmethod
    def latent_dim(self) -> int: ...

    @abstractmethod
    def encode(self, wave: Tensor) -> Posterior:
        """Encode (batch, latents · samples_per_latent) samples in [-1, 1]."""

    @property
    def decoder_identity(self) -> str:
        """A name that two codecs share only if they decode latents alike."""
        return self.identity

    def preload(self) -> None:
        """Read the weights that `decode` needs now, so that a missing file is found before the sampling, not after."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Turn (batch, latents, channels), not normalised, into (batch, latents · samples_per_latent) samples."""

    def round_trip(self, audio: Audio) -> Audio:
        """Encode a sound and decode it. The result is mono, at the codec's rate, and as long as the sound."""
        if not audio.samples.numel():
            raise ValueError("The sound has no samples.")
        wave = without_clipping(audio.mono().resample(self.sample_rate)).samples.detach().float()
        whole_latents = max(2, math.ceil(len(wave) / self.samples_per_latent)) * self.samples_per_latent
        latents = self.encode(F.pad(wave, (0, whole_latents - len(wave)))[None]).mean
        return without_clipping(Audio(self.decode(latents)[0, : len(wave)].cpu(), self.sample_rate))

    @cached_property
    def _mel(self) -> LogMel:
        return LogMel(self.sample_rate).to(self.device)


@dataclass(frozen=True)
class FrameFormat:
    """The frames that an encoder reads: `rate` a second, `size` pixels square.

    With `crop`, the short side is resized to `size` and the centre is kept. Without, the picture is squashed.
    """

    rate: int
    size: int
    crop: bool = False


class VideoEncoder(FrozenPart[EncoderConfig]):
    """Turns a clip's frames into tokens that are spread over the clip in time order."""

    encodes_frames_alone = False  # Whether each frame gives one token, whatever the others show.

    @property
    @abstractmethod
    def frame_format(self) -> FrameFormat: ...

    @property
    @abstractmethod
    def dim(self) -> int: ...

    def frame_count(self, duration_s: float) -> int:
        """Return how many frames `encode` needs for a clip. The last is repeated where the video has too few."""
        return max(1, math.floor(duration_s * self.frame_format.rate + 1e-6))

    def token_count(self, duration_s: float) -> int:
        """Return how many tokens `encode` gives for a clip. It must not load weights."""
        return self.frame_count(duration_s)

    @abstractmethod
    def encode(self, frames: Tensor, *, batch_size: int = 16) -> Tensor:
        """Turn one clip's uint8 RGB (frames, 3, size, size) into (tokens, dim), about `batch_size` frames at a time."""

    def encode_clips(self, clips: Sequence[Tensor], *, batch_size: int = 16) -> Sequence[Tensor]:
        """Return what `encode` gives for each of several clips of one length. A batch may run across them."""
        if self.encodes_frames_alone and len(clips) > 1:
            return list(self.encode(torch.cat(list(clips)), batch_size=batch_size).split(len(clips[0])))
        return [self.encode(frames, batch_size=batch_size) for frames in clips]


class TextEncoder(FrozenPart[EncoderConfig]):
    """Turns texts into a fixed number of tokens each."""

    length: int  # How many tokens each text becomes.

    @property
    @abstractmethod
    def dim(self) -> int: ...

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Tensor:
        """Return (len(texts), length, dim). The empty string gives the network's empty text."""


def weights_digest(module: nn.Module, *, without: tuple[str, ...] = ()) -> str:
    """Return a short hash of a module's weights, for `identity`. It is the same in float32 and in bfloat16.

    Keys that start with one of `without` are left out.
    """
    digest = hashlib.sha256()
    for key, tensor in sorted(module.state_dict().items()):
        if key.startswith(without):
            continue
        values = tensor.flatten()
        sample = values[:: max(1, len(values) // 256)]
        digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
