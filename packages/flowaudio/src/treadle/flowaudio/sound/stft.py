"""The short-time Fourier transform that the codecs share, and Griffin-Lim, which finds phases for its magnitudes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

PHASE_PERIOD = 128  # Frames. The first guess at the phases repeats, so a frame gets the same one in any chunk.
_SIZES = {16_000: 1024, 44_100: 2048}  # By sample rate, as MMAudio's.


class ShortTimeFourier(nn.Module):
    """Hann windows, a quarter of their size apart. With `padding` at each end, a sound has a frame for each hop."""

    window: Tensor

    def __init__(self, sample_rate: int):
        super().__init__()
        self.size = _SIZES[sample_rate]
        self.hop = self.size // 4
        self.padding = (self.size - self.hop) // 2
        self.register_buffer("window", torch.hann_window(self.size), persistent=False)

    def analyse(self, padded: Tensor) -> Tensor:
        """Turn (batch, samples) into complex (batch, frames, bins)."""
        spectrum: Tensor = torch.fft.rfft(padded.unfold(1, self.size, self.hop) * self.window)
        return spectrum

    def synthesise(self, spectrum: Tensor) -> Tensor:
        """Return the padded samples, multiplied by `envelope`."""
        return self._overlap_add(torch.fft.irfft(spectrum) * self.window)

    def envelope(self, frames: int) -> Tensor:
        """Return the sum of the squared windows at each padded sample: (1, samples)."""
        return self._overlap_add(self.window.square().expand(1, frames, -1))

    @staticmethod
    def griffin_lim(magnitude: Tensor, make_consistent: Callable[[Tensor], Tensor], iterations: int) -> Tensor:
        """Return a spectrum of this magnitude whose frames nearly agree, by fast Griffin-Lim (Perraudin et al., 2013).

        Args:
            make_consistent: Synthesises a spectrum, and analyses the samples again.
        """
        # Zero phases would start every frame as a click, which comes out as a buzz at the frame rate.
        phases = torch.rand(PHASE_PERIOD, magnitude.shape[2], generator=torch.Generator().manual_seed(0))
        phases = phases[torch.arange(magnitude.shape[1]) % PHASE_PERIOD].to(magnitude.device)
        spectrum = torch.polar(magnitude, 2 * math.pi * phases)
        previous = torch.zeros_like(spectrum)
        for _ in range(iterations):
            consistent = make_consistent(spectrum)
            spectrum, previous = magnitude * torch.sgn(consistent - 0.99 / 1.99 * previous), consistent
        return spectrum

    def _overlap_add(self, frames: Tensor) -> Tensor:
        batch, count, _ = frames.shape
        hops = frames.new_zeros(batch, count + 3, self.hop)
        for offset, quarter in enumerate(frames.split(self.hop, dim=2)):
            hops[:, offset : offset + count] += quarter
        return hops.flatten(1)
