"""Log-mel spectrograms in MMAudio's two formats: making them, and inverting them without a vocoder."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.sound.stft import PHASE_PERIOD, ShortTimeFourier

_FLOOR = 1e-5
_FORMATS = {16_000: (80, 10.0), 44_100: (128, math.e)}  # By sample rate: the bands, and the base of the logarithm.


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

    filters: Tensor

    def __init__(self, sample_rate: int):
        super().__init__()
        self.stft = ShortTimeFourier(sample_rate)
        self.fft_size, self.hop = self.stft.size, self.stft.hop
        self.bands, base = _FORMATS[sample_rate]
        self.log_base = math.log(base)
        filters = filterbank(sample_rate, self.fft_size, self.bands)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        padded = F.pad(wave.float().clamp(-1, 1), (self.stft.padding, self.stft.padding), mode="reflect")
        spectrum = self.stft.analyse(padded)
        magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
        with torch.autocast(wave.device.type, enabled=False):
            return (self.filters @ magnitude.transpose(1, 2)).clamp(min=_FLOOR).log() / self.log_base

    def invert(self, mel: Tensor, *, iterations: int = 32) -> Tensor:
        """Find (batch, frames · hop) samples with this log-mel, by Griffin-Lim.

        The result depends on nothing but the item's own `mel`. A long one is done in chunks that meet exactly.
        """
        # An iteration carries a frame's influence three frames further.
        margin = math.ceil(3 * (iterations + 1) / PHASE_PERIOD) * PHASE_PERIOD
        return in_chunks(lambda chunk: self._griffin_lim(chunk, iterations), mel, size=8 * PHASE_PERIOD, margin=margin)

    def _griffin_lim(self, mel: Tensor, iterations: int) -> Tensor:
        with torch.autocast(mel.device.type, enabled=False):
            magnitude = self._magnitude(mel.float())
        stft = self.stft
        envelope = stft.envelope(mel.shape[2]).clamp(min=1e-2)
        spectrum = stft.griffin_lim(magnitude, lambda each: stft.analyse(stft.synthesise(each) / envelope), iterations)
        return (stft.synthesise(spectrum) / envelope)[:, stft.padding : -stft.padding]

    def _magnitude(self, mel: Tensor) -> Tensor:
        """Return a non-negative (batch, frames, bins) spectrum that the filterbank maps close to `mel`."""
        # No sound in [-1, 1] has more in a band than a full window in every bin; a model's output may claim to.
        loudest = self.stft.window.sum() * self.filters.sum(1)
        bands = torch.minimum((mel.transpose(1, 2) * self.log_base).exp(), loudest)
        spread = self.filters / self.filters.sum(0).clamp(min=1e-12)
        magnitude = (bands / self.filters.sum(1)) @ spread
        for _ in range(8):  # Richardson–Lucy updates, which keep it positive and smooth.
            magnitude = magnitude * ((bands / (magnitude @ self.filters.T).clamp(min=1e-12)) @ spread)
        return magnitude
