from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.evaluation.distances import power_spectrogram

HOP_S = 0.01
TOLERANCE_S = 0.1
_RANGE_DB = 40.0  # Whatever is this far under the loudest moment counts as silence,
_SILENCE_DB = -70.0  # and so does all of a clip this quiet.
_MIN_RISE_DB = 3.0
_MIN_GAP_FRAMES = 8
_MAX_OFFSET_FRAMES = 50
_BAND_EDGES_HZ = (20, 125, 250, 500, 750, 1000, 1500, 2000, 3000, 4000, 6000, 8000)


@dataclass(frozen=True)
class Onset:
    """A moment at which a sound begins. `strength` is the rise in dB, averaged over the bands."""

    time_s: float
    strength: float = 1.0


def onset_envelope(samples: Tensor, sample_rate: int) -> Tensor:
    """Return, every `HOP_S`, how far a [samples] sound rises above its last 20 to 50 ms: dB, averaged over bands."""
    window, hop = round(0.032 * sample_rate), round(HOP_S * sample_rate)
    power = power_spectrogram(samples, window, hop)
    band = torch.bucketize(torch.fft.rfftfreq(window, 1 / sample_rate), torch.tensor(_BAND_EDGES_HZ))
    bands = power.new_zeros(len(_BAND_EDGES_HZ) + 1, power.shape[1]).index_add(0, band, power)[1:-1]
    level = 10 * bands.clamp_min(1e-20).log10()
    floor = max(float(level.max()) - _RANGE_DB, _SILENCE_DB)
    level = level.clamp_min(floor)
    before = F.max_pool1d(F.pad(level, (5, 0), value=floor), 4, stride=1)[:, : level.shape[1]]
    rise = (level - before).clamp_min(0).mean(0)
    rise[-2:] = 0  # These frames see the cut at the end, which sounds like a click.
    return rise


def find_onsets(envelope: Tensor) -> list[Onset]:
    """Return the envelope's peaks of at least 3 dB that are the highest within 80 ms."""
    highest = F.max_pool1d(envelope[None], 2 * _MIN_GAP_FRAMES + 1, stride=1, padding=_MIN_GAP_FRAMES)[0]
    peaks = ((envelope == highest) & (envelope >= _MIN_RISE_DB)).nonzero()[:, 0].tolist()
    return [Onset(frame * HOP_S, float(envelope[frame])) for frame in peaks]


def envelope_offset_s(real: Tensor, generated: Tensor) -> float | None:
    """Return how late `generated` is, within ±0.5 s, by cross-correlation. None if either has nothing to align."""
    scores = F.conv1d(F.pad(generated, (_MAX_OFFSET_FRAMES, _MAX_OFFSET_FRAMES))[None], real[None, None])[0]
    return (int(scores.argmax()) - _MAX_OFFSET_FRAMES) * HOP_S if scores.max() > 0 else None


def _match(real: Sequence[Onset], generated: Sequence[Onset], tolerance_s: float) -> list[tuple[float, bool]]:
    """Give each generated onset, strongest first, the nearest free real one. Return (strength, whether it got one)."""
    free = [onset.time_s for onset in real]
    results = []
    for onset in sorted(generated, key=lambda onset: -onset.strength):
        distance, nearest = min(((abs(time - onset.time_s), time) for time in free), default=(float("inf"), 0.0))
        hit = distance <= tolerance_s + 1e-9
        if hit:
            free.remove(nearest)
        results.append((onset.strength, hit))
    return results


def score_onsets(
    clips: Sequence[tuple[Sequence[Onset], Sequence[Onset]]], tolerance_s: float = TOLERANCE_S
) -> dict[str, float | None]:
    """Score each clip's (real, generated) onsets. One counts as right within `tolerance_s` of a free real one.

    `onset_accuracy` is the share of clips with the right number of onsets. `onset_f1` and `onset_ap` (average
    precision, ranked by strength) pool all the clips, and are None when there is no real onset.
    """
    matches = (result for clip in clips for result in _match(*clip, tolerance_s))
    ranked = sorted(matches, key=lambda result: (-result[0], result[1]))
    real_count = sum(len(real) for real, _ in clips)
    hits, precisions = 0, 0.0
    for rank, (_, hit) in enumerate(ranked, 1):
        hits += hit
        precisions += hit * hits / rank
    return {
        "onset_accuracy": sum(len(real) == len(generated) for real, generated in clips) / len(clips),
        "onset_f1": 2 * hits / (real_count + len(ranked)) if real_count else None,
        "onset_ap": precisions / real_count if real_count else None,
    }
