"""Log-mel spectrograms in MMAudio's two formats: making them, inverting them without a vocoder, and drawing them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.sound.audio import Audio

_FLOOR = 1e-5
_PHASE_PERIOD = 128  # Frames. The first guess at the phases repeats, so a frame gets the same one in any chunk.

# Sample rate: FFT size, bands and base of the logarithm. The hop is a quarter of the FFT.
_FORMATS = {16_000: (1024, 80, 10.0), 44_100: (2048, 128, math.e)}

_MAX_COLUMNS = 2048
_COLOURS = np.array([(0, 0, 5), (70, 15, 110), (185, 55, 120), (250, 140, 95), (252, 250, 195)])


def filterbank(sample_rate: int, fft_size: int, bands: int) -> Tensor:
    """Return Slaney's (bands, fft_size / 2 + 1) mel filters: triangles of equal area, spaced linearly below 1 kHz."""
    per_log = 27 / math.log(6.4)
    mels = torch.linspace(0, 15 + per_log * math.log(sample_rate / 2000), bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) / per_log).exp())[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, sample_rate / 2, fft_size // 2 + 1, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


class LogMel(nn.Module):
    """Turns (batch, samples) in [-1, 1], at 16 or 44.1 kHz, into log-mel frames, (batch, bands, samples // hop)."""

    window: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int):
        super().__init__()
        self.fft_size, self.bands, base = _FORMATS[sample_rate]
        self.hop = self.fft_size // 4
        self.padding = (self.fft_size - self.hop) // 2
        self.log_base = math.log(base)
        filters = filterbank(sample_rate, self.fft_size, self.bands)
        self.register_buffer("window", torch.hann_window(self.fft_size), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        padded = F.pad(wave.float().clamp(-1, 1), (self.padding, self.padding), mode="reflect")
        spectrum = self._analyse(padded)
        magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
        with torch.autocast(wave.device.type, enabled=False):
            return (self.filters @ magnitude.transpose(1, 2)).clamp(min=_FLOOR).log() / self.log_base

    def invert(self, mel: Tensor, *, iterations: int = 32) -> Tensor:
        """Find (batch, frames · hop) samples with this log-mel, by fast Griffin-Lim (Perraudin et al., 2013).

        The result depends on nothing but the item's own `mel`. A long one is done in chunks that meet exactly.
        """
        # An iteration carries a frame's influence three frames further.
        margin = math.ceil(3 * (iterations + 1) / _PHASE_PERIOD) * _PHASE_PERIOD
        return in_chunks(lambda chunk: self._griffin_lim(chunk, iterations), mel, size=8 * _PHASE_PERIOD, margin=margin)

    def _griffin_lim(self, mel: Tensor, iterations: int) -> Tensor:
        with torch.autocast(mel.device.type, enabled=False):
            magnitude = self._magnitude(mel.float())
        # Zero phases would start every frame as a click, which comes out as a buzz at the frame rate.
        phases = torch.rand(_PHASE_PERIOD, magnitude.shape[2], generator=torch.Generator().manual_seed(0))
        phases = phases[torch.arange(mel.shape[2]) % _PHASE_PERIOD].to(mel.device)
        spectrum = torch.polar(magnitude, 2 * math.pi * phases)
        envelope = self._overlap_add(self.window.square().expand(1, mel.shape[2], -1)).clamp(min=1e-2)
        previous = torch.zeros_like(spectrum)
        for _ in range(iterations):
            consistent = self._analyse(self._synthesise(spectrum) / envelope)
            spectrum, previous = magnitude * torch.sgn(consistent - 0.99 / 1.99 * previous), consistent
        return (self._synthesise(spectrum) / envelope)[:, self.padding : -self.padding]

    def _magnitude(self, mel: Tensor) -> Tensor:
        """Return a non-negative (batch, frames, bins) spectrum that the filterbank maps close to `mel`."""
        # No sound in [-1, 1] has more in a band than a full window in every bin; a model's output may claim to.
        loudest = self.window.sum() * self.filters.sum(1)
        bands = torch.minimum((mel.transpose(1, 2) * self.log_base).exp(), loudest)
        spread = self.filters / self.filters.sum(0).clamp(min=1e-12)
        magnitude = (bands / self.filters.sum(1)) @ spread
        for _ in range(8):  # Richardson–Lucy updates, which keep it positive and smooth.
            magnitude = magnitude * ((bands / (magnitude @ self.filters.T).clamp(min=1e-12)) @ spread)
        return magnitude

    def _analyse(self, padded: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.rfft(padded.unfold(1, self.fft_size, self.hop) * self.window)
        return spectrum

    def _synthesise(self, spectrum: Tensor) -> Tensor:
        return self._overlap_add(torch.fft.irfft(spectrum) * self.window)

    def _overlap_add(self, frames: Tensor) -> Tensor:
        batch, count, _ = frames.shape
        hops = frames.new_zeros(batch, count + 3, self.hop)
        for offset, quarter in enumerate(frames.split(self.hop, dim=2)):
            hops[:, offset : offset + count] += quarter
        return hops.flatten(1)


def spectrogram(audio: Audio) -> NDArray[np.uint8]:
    """Return a sound's log-mel as an RGB (height, width, 3) picture, with time to the right and pitch upwards.

    Colours span a fixed 90 dB, so that two pictures compare. Past 2,048 frames, a column is the loudest of several.
    """
    rate = 16_000 if audio.sample_rate <= 16_000 else 44_100
    wave = Audio(torch.atleast_2d(audio.samples).mean(0).cpu(), audio.sample_rate).resample(rate).samples
    front_end = LogMel(rate)
    wave = F.pad(wave, (0, max(-len(wave) % front_end.hop, front_end.fft_size - len(wave))))
    mel = in_chunks(front_end, wave[None], size=1024 * front_end.hop, margin=2 * front_end.hop)
    mel = F.max_pool1d(mel, math.ceil(mel.shape[2] / _MAX_COLUMNS), ceil_mode=True)[0]
    decibels = mel.flip(0).numpy() * (20 * front_end.log_base / math.log(10))
    stops = np.linspace(-80, 10, len(_COLOURS))
    picture = np.stack([np.interp(decibels, stops, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)
    return picture.repeat(2, axis=0).repeat(2 if picture.shape[1] <= _MAX_COLUMNS // 2 else 1, axis=1)
