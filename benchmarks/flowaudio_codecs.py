"""What the codecs without weights keep of the sample sounds, and of tonal ones from Debian's sonic-pi-samples."""

import math
import statistics

import torch
from _downloads import unpacked

from treadle.flowaudio import Audio, CodecConfig, ModelConfig, sample_sounds
from treadle.flowaudio.evaluation.distances import log_spectral_distance
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.sound.audio import without_clipping

TONAL = ("guit_*", "bass_*", "ambi_piano", "ambi_choir", "ambi_drone", "ambi_glass_*")
CODECS = [("mel", 40), ("mel", 160), ("bands", 40), ("bands", 64), ("bands", 80), ("bands", 128)]


def first_two_seconds(file, rate):
    return without_clipping(Audio(Audio.load(file, sample_rate=rate).samples[: 2 * rate], rate))


def level_error_db(sound, result):
    return abs(10 * math.log10(result.samples.square().sum() / sound.samples.square().sum()))


def pitch_error_cents(sound, result):
    """How far the strongest partial above 30 Hz moves, within three semitones: the median over loud quarter seconds."""
    size = sound.sample_rate // 4
    real, ours = (
        torch.fft.rfft(each.samples.unfold(0, size, size // 2) * torch.hann_window(size), 16 * size).abs()
        for each in (sound, result)
    )
    errors = []
    for before, after in zip(real, ours, strict=True):
        if before.max() > 0.1 * real.max():
            peak = int(before[120:].argmax()) + 120  # A bin is a quarter of a hertz.
            low, high = int(peak / 1.19), int(peak * 1.19) + 1
            errors.append(abs(1200 * math.log2((low + int(after[low:high].argmax())) / peak)))
    return statistics.median(errors)


def main(tonal_files):
    print(f"{len(tonal_files)} tonal sounds. The worst level error in dB, of the samples and of those; then of those,")
    print("the mean log-spectral distance in dB and the median pitch error in cents.")
    for rate in (16_000, 44_100):
        hits = [first_two_seconds(file, rate) for file in sorted(sample_sounds().glob("*.flac"))]
        tonal = [first_two_seconds(file, rate) for file in tonal_files]
        for kind, channels in CODECS:
            codec = FrozenParts.from_config(ModelConfig(codec=CodecConfig(kind, rate, channels))).codec
            pairs = [(sound, codec.round_trip(sound)) for sound in tonal]
            hit_level = max(level_error_db(sound, codec.round_trip(sound)) for sound in hits)
            tonal_level = max(level_error_db(*pair) for pair in pairs)
            distance = statistics.fmean(log_spectral_distance(a.samples, b.samples, rate) for a, b in pairs)
            pitch = statistics.median(pitch_error_cents(*pair) for pair in pairs)
            print(
                f"{rate:6} {kind:6}{channels:4}{hit_level:8.2f}{tonal_level:8.2f}{distance:8.1f}{pitch:8.0f}",
                flush=True,
            )


if __name__ == "__main__":
    with unpacked(debs=["sonic-pi-samples"]) as files:
        main(sorted(file for pattern in TONAL for file in files.rglob(f"{pattern}.flac")))
