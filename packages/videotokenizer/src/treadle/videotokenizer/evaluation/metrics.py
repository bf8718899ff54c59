"""Measures of a reconstruction, summed chunk by chunk so that a video of any length takes the same memory.

Pixels arrive in [-1, 1] and are measured in [0, 1]. Reconstructions are clamped to that range, and not rounded.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

SSIM_WINDOW = 11
MAX_PSNR = 100.0  # What a perfect reconstruction scores, as JSON has no infinity.

Distance = Callable[[Tensor, Tensor], Tensor]
"""Takes a reconstruction and its target, both (batch, 3, frames, height, width) in [-1, 1], and gives a scalar."""


def psnr(mean_squared_error: float) -> float:
    """Return the PSNR in decibels, for pixels in [0, 1]."""
    return min(MAX_PSNR, -10 * math.log10(mean_squared_error)) if mean_squared_error else MAX_PSNR


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean SSIM (Wang et al., 2004) of (..., height, width) planes in [0, 1], with a Gaussian of σ 1.5."""
    taps = [math.exp(-((tap - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)) for tap in range(SSIM_WINDOW)]
    # Variances are differences of large numbers, so centre the pixels first. Sums of slices keep full precision where
    # a convolution would drop to TF32.
    a, b = a - 0.5, b - 0.5
    moments = torch.stack([a, b, a * a + b * b, a * b])
    for dim in (-1, -2):
        length = moments.shape[dim] - SSIM_WINDOW + 1
        total = torch.zeros_like(moments.narrow(dim, 0, length))
        for offset, tap in enumerate(taps):
            total.add_(moments.narrow(dim, offset, length), alpha=tap / sum(taps))
        moments = total
    mean_a, mean_b, squares, product = moments
    structure: Tensor = (2 * (product - mean_a * mean_b) + 0.03**2) / (squares - mean_a**2 - mean_b**2 + 0.03**2)
    mean_a, mean_b = mean_a + 0.5, mean_b + 0.5
    luminance: Tensor = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (luminance * structure).mean()


class FileScores:
    """The scores of one video or still, given chunk by chunk. `perceptual` is a further distance to report."""

    def __init__(self, perceptual: Distance | None = None) -> None:
        self.frames = 0
        self._perceptual = perceptual
        self._sums: dict[str, tuple[float, int]] = {}
        self._last_error: Tensor | None = None

    def add(self, reconstruction: Tensor, target: Tensor) -> None:
        """Score the next chunk. Both are (3, frames, height, width) in [-1, 1]."""
        for made, wanted in zip(reconstruction.float().clamp(-1, 1).unbind(1), target.float().unbind(1), strict=True):
            error = (made - wanted) / 2
            squared = error.square().mean().item()
            if math.isnan(squared):
                squared = 1.0  # A diverged model must score the worst, not the best.
            scores = {"mse": squared, "frame_psnr": psnr(squared)}
            if min(made.shape[1:]) >= SSIM_WINDOW:
                scores["ssim"] = ssim((made + 1) / 2, (wanted + 1) / 2).item()
            if self._last_error is not None:
                scores["flicker"] = (error - self._last_error).abs().mean().item()
            if self._perceptual is not None:
                scores["perceptual"] = self._perceptual(made[None, :, None], wanted[None, :, None]).item()
            for name, value in scores.items():
                total, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = total + value, count + 1
            self._last_error = error
            self.frames += 1

    def result(self) -> dict[str, float]:
        """Return the means over frames, and `psnr` from the mean squared error of all frames together.

        `flicker` is the mean absolute difference between the reconstruction's change from one frame to the next and
        the target's. A still has none, and a picture under 11 pixels has no `ssim`.
        """
        means = {name: total / count for name, (total, count) in self._sums.items()}
        return {"psnr": psnr(means.pop("mse")), **means}


def mean_scores(files: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return each score's mean over the files that have it. A long file counts as much as a short one."""
    values: dict[str, list[float]] = {}
    for scores in files:
        for name, value in scores.items():
            values.setdefault(name, []).append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


@dataclass
class TokenStats:
    """Sums of latents and counts of indices. Those of several files or ranks add up with `merge`."""

    positions: int = 0
    sums: Tensor | float = 0.0
    squares: Tensor | float = 0.0
    counts: list[Counter[int]] = field(default_factory=list)  # How often each index was seen, per quantizer stage.

    def add_latents(self, latents: Tensor) -> None:
        """Count (batch, channels, ...) latents."""
        values = latents.detach().cpu().double().movedim(1, 0).flatten(1)
        self.merge(TokenStats(values.shape[1], values.sum(1), values.square().sum(1)))

    def add_indices(self, indices: Tensor) -> None:
        """Count (batch, frames, height, width) indices, or (batch, stages, frames, height, width)."""
        stages = indices.unbind(1) if indices.ndim == 5 else [indices]
        seen = (stage.unique(return_counts=True) for stage in stages)
        self.merge(TokenStats(counts=[Counter(dict(zip(k.tolist(), n.tolist(), strict=True))) for k, n in seen]))

    def merge(self, other: "TokenStats") -> None:
        self.positions += other.positions
        self.sums, self.squares = self.sums + other.sums, self.squares + other.squares
        for stage, seen in enumerate(other.counts):
            if stage == len(self.counts):
                self.counts.append(Counter())
            self.counts[stage].update(seen)

    def mean_and_std(self) -> tuple[list[float], list[float]]:
        """Return each channel's mean and standard deviation, over every position seen."""
        mean = torch.as_tensor(self.sums) / self.positions
        return mean.tolist(), (self.squares / self.positions - mean.square()).clamp_min(0).sqrt().tolist()

    def codebook(self, size: int) -> dict[str, float]:
        """Return the share of the `size` codes that were seen, and exp(entropy) of their use, as means over stages."""
        totals = [(stage, stage.total()) for stage in self.counts]
        entropies = (-sum(n / total * math.log(n / total) for n in stage.values()) for stage, total in totals)
        return {
            "codebook_usage": sum(map(len, self.counts)) / (size * len(self.counts)),
            "perplexity": sum(map(math.exp, entropies)) / len(self.counts),
        }
