"""The codecs, which turn sound into latents and back: two that have no weights, and MMAudio's."""

import math
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.loading.weight_files import VAE_FILES, VOCODER_FILES, weights_file, write_weights
from treadle.flowaudio.networks import vae, vocoder
from treadle.flowaudio.networks.weights import build_with_weights, preset_with, size_of
from treadle.flowaudio.parts.interfaces import FrozenCodec, Posterior, weights_digest
from treadle.flowaudio.sound.bands import BandPowers

# About 70 dB under full-scale noise. With the front end's own floor, digital silence would be an outlier.
_MEL_FLOOR = 2e-4
_VAE_MARGIN = 48  # Latents. Its convolutions reach about 24; only its attention reaches further.


class _WeightlessCodec(FrozenCodec):
    """A codec that its config describes in full."""

    @property
    def identity(self) -> str:
        return f"{self.config.kind}:{self.sample_rate}:{self.config.channels}"

    @property
    def latent_dim(self) -> int:
        return self.config.channels


class MelCodec(_WeightlessCodec):
    """A codec whose latent is the first cosine coefficients of two log-mel frames. Griffin-Lim restores the sound.

    Three quarters of the channels describe the sum of the two frames, and the rest their difference.
    With as many channels as two frames have bands, the log-mel is kept whole.
    """

    default_guidance = 1.5  # Guidance extrapolates, and in log-mel that multiplies the level.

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
        mel = self._mel(wave.to(self.device)).clamp(min=math.log(_MEL_FLOOR) / self._mel.log_base)
        pairs = mel.transpose(1, 2).reshape(len(wave), -1, 2 * self._mel.bands)
        mean = (pairs.cpu().double() @ self._basis.T).float().to(self.device)
        return Posterior(mean, torch.zeros_like(mean))

    def decode(self, latents: Tensor) -> Tensor:
        pairs = (latents.cpu().double() @ self._basis).float().to(self.device)
        return self._mel.invert(pairs.reshape(len(latents), -1, self._mel.bands).transpose(1, 2))


class BandCodec(_WeightlessCodec):
    """A codec that keeps level and pitch. Its channels are the amplitudes of frequency bands.

    They are compressed by a power law. Unlike a logarithm, that puts silence at 0, where a small error is not heard.
    """

    default_guidance = 3.0
    exponent = 0.4  # A latent is a band's root mean square to this power.

    @cached_property
    def _bands(self) -> BandPowers:
        return BandPowers(self.sample_rate, self.latent_dim).to(self.device)

    def encode(self, wave: Tensor) -> Posterior:
        mean = self._bands(wave.to(self.device)).mT ** (self.exponent / 2)
        return Posterior(mean, torch.zeros_like(mean))

    def decode(self, latents: Tensor) -> Tensor:
        # No sound in [-1, 1] has a latent over 1, or under 0; a model's output may.
        return self._bands.invert(latents.to(self.device).clamp(0, 1).mT ** (2 / self.exponent))


class VAECodec(FrozenCodec):
    """MMAudio's codec: a VAE between log-mel and latents, and a vocoder. Each network is read when first used."""

    @property
    def identity(self) -> str:
        return f"vae:{self.sample_rate}:{weights_digest(self._encoder)}"

    @cached_property
    def decoder_identity(self) -> str:
        return f"vae:{self.sample_rate}:{weights_digest(self._decoder)}:{weights_digest(self._vocoder)}"

    def _weights_source(self) -> str | None:
        return self.config.vae

    @property
    def latent_dim(self) -> int:
        return 20 if self.sample_rate == 16_000 else 40

    @torch.no_grad()
    def encode(self, wave: Tensor) -> Posterior:
        def encode_chunk(mel: Tensor) -> Tensor:
            return torch.stack(self._encoder.encode(mel)).float()

        mel = self._mel(wave.to(self.device))  # It has two frames for each latent.
        both = in_chunks(encode_chunk, mel, size=2 * self._vae_chunk, margin=2 * _VAE_MARGIN, fade=_VAE_MARGIN)
        mean, logvar = both.transpose(2, 3)
        return Posterior(mean, (logvar / 2).exp())

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        # Chunks are blended as log-mel, which has no phase to cancel. The vocoder's chunks meet exactly.
        latents = latents.to(self.device).transpose(1, 2)
        mel = in_chunks(self._decoder.decode, latents, size=self._vae_chunk, margin=_VAE_MARGIN, fade=_VAE_MARGIN // 2)
        # Of equal length, because torch's CPU convolutions keep about 100 MB of kernels for each length they meet.
        size, margin = 2 * self.latent_count(8.0), self._vocoder.context_frames
        return in_chunks(self._vocoder, mel, size=size, margin=margin, equal=True)[:, 0].float()

    def preload(self) -> None:
        _ = self._decoder, self._vocoder

    def save(self, folder: Path) -> dict[str, str]:
        whole = read_weights(weights_file(self.config.vae, *VAE_FILES[self.sample_rate])).tensors
        vae_file = write_weights(folder, "vae", whole)
        return {"vae": vae_file, "vocoder": write_weights(folder, "vocoder", self._vocoder.state_dict())}

    @property
    def _vae_chunk(self) -> int:
        """How many latents the VAE takes at a time. With its margins, that is the 8 s of MMAudio's training clips."""
        return self.latent_count(8.0) - 2 * _VAE_MARGIN

    @cached_property
    def _encoder(self) -> vae.AudioVAE:
        return self._load_vae_half("encoder", "encoder.conv_in.weight", 0)

    @cached_property
    def _decoder(self) -> vae.AudioVAE:
        return self._load_vae_half("decoder", "decoder.conv_out.weight", 1)

    def _load_vae_half(self, half: str, width_key: str, width_axis: int) -> vae.AudioVAE:
        file = weights_file(self.config.vae, *VAE_FILES[self.sample_rate])
        state = read_weights(file, prefix=(f"{half}.", "data_")).tensors
        problem = f"{file} does not hold the weights of a VAE for {self.sample_rate} Hz."
        name = preset_with(vae.PRESETS, problem, mel_bands=self._mel.bands, width=size_of(state, width_key, width_axis))
        halves = {"encoder": half == "encoder", "decoder": half == "decoder"}
        return build_with_weights(lambda: vae.AudioVAE(vae.PRESETS[name], **halves), state).to(self.device, self.dtype)

    @cached_property
    def _vocoder(self) -> vocoder.Vocoder:
        file = weights_file(self.config.vocoder, *VOCODER_FILES[self.sample_rate])
        state = {key.removeprefix("generator."): value for key, value in read_weights(file).tensors.items()}
        width = size_of(state, "conv_pre.bias", 0)
        problem = f"{file} does not hold the weights of a vocoder for {self.sample_rate} Hz."
        name = preset_with(vocoder.PRESETS, problem, mel_bands=self._mel.bands, width=width)
        return vocoder.Vocoder.from_state_dict(state, preset=name).to(self.device, self.dtype)
