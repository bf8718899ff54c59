"""The power of a sound in overlapping frequency bands, and finding a sound that has those powers.

Two properties carry level and pitch through the round trip. The bands' triangles add up to 1 at every frequency, so
no power is lost. And a tone is shared between two bands in proportion to its place between their centres.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.flowaudio.chunks import in_chunks
from treadle.flowaudio.sound.stft import PHASE_PERIOD, ShortTimeFourier

_CORNER_HZ = 300  # Bands are evenly spaced well below this, and by equal ratios well above.
_TONES_PER_BIN = 2
_TONE_ITERATIONS = 100
_PHASE_ITERATIONS = 32
_LEVEL_ITERATIONS = 24
_PEAK = 0.9
_TINY = 1e-20


class BandPowers(nn.Module):
    """Turns (batch, samples) into (batch, bands, steps). A step is two frames, and its bands sum to its mean square."""

    triangles: Tensor  # (bands, bins): each bin's share in each band.
    tones: Tensor  # (tones, bins): the power spectrum of steady tones, at closely spaced pitches.

    def __init__(self, sample_rate: int, bands: int):
        super().__init__()
        self.stft = stft = ShortTimeFourier(sample_rate)
        bins = stft.size // 2 + 1
        bin_hz, band = sample_rate / stft.size, np.arange(bands)
        centres_hz = _CORNER_HZ * np.expm1(np.linspace(0, math.log1p(sample_rate / 2 / _CORNER_HZ), bands))
        # The lowest bands are kept a bin apart, or some would hold no bin at all.
        place = np.interp(np.arange(bins), np.maximum(centres_hz / bin_hz, band), band)
        triangles = torch.from_numpy(1 - abs(place - band[:, None])).clamp(min=0)
        lobe = torch.fft.fft(stft.window.double(), _TONES_PER_BIN * stft.size).abs().square()
        tones = lobe[
            (torch.arange(_TONES_PER_BIN * (bins - 1) + 1)[:, None] - _TONES_PER_BIN * torch.arange(bins)).abs()
        ]
        tones = tones / tones.sum(1, keepdim=True)
        self.register_buffer("triangles", triangles.float(), persistent=False)
        self.register_buffer("tones", tones.where(tones > 1e-9, 0).float(), persistent=False)
        self.to_mean_square = 2 / (stft.size * float(stft.window.square().sum()))  # Parseval's theorem.

    def forward(self, wave: Tensor) -> Tensor:
        def measure(chunk: Tensor) -> Tensor:
            return self._powers(self._analyse(chunk / _coverage(self._envelope(chunk.shape[1] // self.stft.hop)))).mT

        with torch.autocast(wave.device.type, enabled=False):
            return in_chunks(measure, wave.float(), size=2048 * self.stft.hop, margin=4 * self.stft.hop)

    def invert(self, powers: Tensor) -> Tensor:
        """Find (batch, samples) with these powers. A long sound is done in chunks that meet."""
        # An iteration carries a step's influence two steps further.
        period = PHASE_PERIOD // 2
        margin = math.ceil(2 * (_PHASE_ITERATIONS + _LEVEL_ITERATIONS + 2) / period) * period
        with torch.autocast(powers.device.type, enabled=False):
            return in_chunks(lambda chunk: self._find_sound(chunk.mT), powers.float(), size=16 * period, margin=margin)

    def _find_sound(self, powers: Tensor) -> Tensor:
        # Between steps, the spectrum is interpolated on a compressed scale, which keeps onsets short.
        compressed = (self._fine_spectrum(powers) / self.to_mean_square) ** 0.15
        magnitude = F.interpolate(compressed.mT, scale_factor=2, mode="linear").mT ** (0.5 / 0.15)
        envelope = self._envelope(magnitude.shape[1])

        def synthesise(spectrum: Tensor) -> Tensor:
            return self.stft.synthesise(spectrum)[:, self.stft.padding : -self.stft.padding] / envelope

        spectrum = self.stft.griffin_lim(magnitude, lambda each: self._analyse(synthesise(each)), _PHASE_ITERATIONS)
        # Frames whose phases still disagree have cancelled in part, so each band is brought back to its power. New
        # phases also make new peaks. Cutting those in every round steers towards phases that need no turning down.
        coverage = _coverage(envelope)
        for _ in range(_LEVEL_ITERATIONS):
            spectrum = self._analyse(synthesise(spectrum).clamp(-_PEAK / coverage, _PEAK / coverage))
            gains = ((powers + _TINY) / (self._powers(spectrum) + _TINY)).clamp(max=100) @ self.triangles
            spectrum = spectrum * gains.sqrt().repeat_interleave(2, dim=1)
        return synthesise(spectrum) * coverage

    def _fine_spectrum(self, powers: Tensor) -> Tensor:
        """Return (batch, steps, bins) that explain `powers` as a sum of tones, by Richardson–Lucy deconvolution."""
        shares = self.triangles @ self.tones.T
        strengths = (powers / shares.sum(1)) @ shares
        for _ in range(_TONE_ITERATIONS):
            # The floor keeps the tones that die out from becoming denormal numbers, which are very slow.
            strengths = (strengths * ((powers / (strengths @ shares.T + _TINY)) @ shares)).clamp(min=_TINY)
        spectrum: Tensor = strengths @ self.tones
        return spectrum

    def _analyse(self, wave: Tensor) -> Tensor:
        return self.stft.analyse(F.pad(wave, (self.stft.padding, self.stft.padding)))

    def _powers(self, spectrum: Tensor) -> Tensor:
        by_frame = (spectrum.real.square() + spectrum.imag.square()) @ self.triangles.T
        by_step: Tensor = by_frame.unflatten(1, (-1, 2)).mean(2)
        return by_step * self.to_mean_square

    def _envelope(self, frames: int) -> Tensor:
        return self.stft.envelope(frames)[:, self.stft.padding : -self.stft.padding]


def _coverage(envelope: Tensor) -> Tensor:
    """Return how much of each sample's amplitude the frames take in: 1, but less at the two ends."""
    return (envelope / 1.5).sqrt()  # Four squared Hann windows add up to 1.5.
