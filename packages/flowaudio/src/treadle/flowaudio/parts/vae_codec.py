"""MMAudio's codec: log-mel through a VAE, and back through the VAE and a BigVGAN vocoder."""

import dataclasses
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpointing import read_weights
from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.hub import MMAUDIO, weights_file
from treadle.flowaudio.model_config import CodecConfig
from treadle.flowaudio.networks import vae, vocoder
from treadle.flowaudio.networks.weights import build_with_weights
from treadle.flowaudio.parts.files import matching_preset, size_of, write_weights
from treadle.flowaudio.parts.interfaces import Codec, Posterior, weights_digest
from treadle.flowaudio.sound.mel import LogMel

# By sample rate: the hub repository and the file.
VAE_FILES = {16_000: (MMAUDIO, "ext_weights/v1-16.pth"), 44_100: (MMAUDIO, "ext_weights/v1-44.pth")}
VOCODER_FILES = {
    16_000: (MMAUDIO, "ext_weights/best_netG.pt"),
    44_100: ("nvidia/bigvgan_v2_44khz_128band_512x", "bigvgan_generator.pt"),
}
_VAE_MARGIN = 48  # Latents. Its convolutions reach about 24; only its attention reaches further.


class VAECodec(Codec):
    """The VAE's encoder, its decoder and the vocoder are each read when first used."""

    @property
    def identity(self) -> str:
        return f"vae:{self.sample_rate}:{weights_digest(self._encoder)}"

    @property
    def latent_dim(self) -> int:
        return 20 if self.sample_rate == 16_000 else 40

    @torch.no_grad()
    def encode(self, wave: Tensor) -> Posterior:
        mel = self._mel(wave.to(self.device))
        both = in_chunks(
            lambda piece: torch.stack(self._encoder.encode(piece)).float(),
            mel,
            size=2 * self._vae_piece,
            margin=2 * _VAE_MARGIN,
            fade=_VAE_MARGIN,
        )
        mean, logvar = both.transpose(2, 3)
        return Posterior(mean, (logvar / 2).exp())

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        # Pieces are blended as log-mel, which has no phase to cancel. The vocoder's pieces meet exactly.
        latents = latents.to(self.device).transpose(1, 2)
        mel = in_chunks(self._decoder.decode, latents, size=self._vae_piece, margin=_VAE_MARGIN, fade=_VAE_MARGIN // 2)
        # Of equal length, because torch's CPU convolutions keep about 100 MB of kernels for each length they meet.
        size, margin = 2 * self.latent_count(8.0), self._vocoder.context_frames
        return in_chunks(self._vocoder, mel, size=size, margin=margin, equal=True)[:, 0].float()

    def preload(self) -> None:
        _ = self._decoder, self._vocoder

    def save(self, folder: Path) -> CodecConfig:
        whole = read_weights(weights_file(self.config.vae, *VAE_FILES[self.sample_rate])).tensors
        return dataclasses.replace(
            self.config,
            vae=write_weights(folder, "vae", whole),
            vocoder=write_weights(folder, "vocoder", self._vocoder.state_dict()),
        )

    @property
    def _vae_piece(self) -> int:
        """With its margins, a piece is as long as the clips that the flow network was trained to make."""
        return self.latent_count(8.0) - 2 * _VAE_MARGIN

    @cached_property
    def _mel(self) -> LogMel:
        return LogMel(self.sample_rate).to(self.device)

    @cached_property
    def _encoder(self) -> vae.AudioVAE:
        return self._half("encoder", "encoder.conv_in.weight", 0)

    @cached_property
    def _decoder(self) -> vae.AudioVAE:
        return self._half("decoder", "decoder.conv_out.weight", 1)

    def _half(self, half: str, width_key: str, width_axis: int) -> vae.AudioVAE:
        file = weights_file(self.config.vae, *VAE_FILES[self.sample_rate])
        state = read_weights(file, prefix=(f"{half}.", "data_")).tensors
        width = size_of(state, width_key, width_axis)
        name = matching_preset(
            vae.PRESETS, file, f"a VAE for {self.sample_rate} Hz", mel_bands=self._mel.bands, width=width
        )
        halves = {"encoder": half == "encoder", "decoder": half == "decoder"}
        return build_with_weights(lambda: vae.AudioVAE(vae.PRESETS[name], **halves), state).to(self.device, self.dtype)

    @cached_property
    def _vocoder(self) -> vocoder.Vocoder:
        file = weights_file(self.config.vocoder, *VOCODER_FILES[self.sample_rate])
        state = {key.removeprefix("generator."): value for key, value in read_weights(file).tensors.items()}
        width = size_of(state, "conv_pre.bias", 0)
        name = matching_preset(
            vocoder.PRESETS, file, f"a vocoder for {self.sample_rate} Hz", mel_bands=self._mel.bands, width=width
        )
        return vocoder.Vocoder.from_state_dict(state, preset=name).to(self.device, self.dtype)
