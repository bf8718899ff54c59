import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.flowaudio.data.media import MediaFile
from treadle.flowaudio.data.store import StoredClip
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.interfaces import Codec
from treadle.flowaudio.parts.video_features import video_features
from treadle.flowaudio.sound.audio import Audio
from treadle.videotokenizer.video import VIDEO_SUFFIXES, probe

SILENT, NO_SOUND, UNREADABLE = "silent", "no sound", "unreadable"  # Stored, as the reasons for skipping.
_PEAK = 0.95
_SILENT_FILE = 1e-6
_SILENT_CLIP = 1e-3  # Of the file's own peak: 60 dB under it.

EncodedClip = tuple[StoredClip, dict[str, Tensor]]  # A clip, and its arrays by name.


@dataclass(frozen=True)
class ExtractSettings:
    """The settings that say how a media file is cut into clips."""

    duration_s: float
    normalize: bool = True  # Scale each file to a peak of 0.95. MMAudio leaves validation and test sets as they are.
    max_clips: int | None = None  # Take at most this many from the start of each file.

    def starts_s(self, length_s: float) -> list[float]:
        """Return where a file's clips start, end to end. A short last one is kept if over half full, or alone."""
        count = max(1, math.ceil(length_s / self.duration_s - 0.5))
        return [index * self.duration_s for index in range(min(count, self.max_clips or count))]


@dataclass(frozen=True)
class SkippedInput:
    """A file or a clip that is left out of a store. `reason` is one of the three above; `detail` names the file."""

    reason: str
    detail: str


def clip_samples(samples: Tensor, start_s: float, duration_s: float, codec: Codec) -> Tensor:
    """Return the clip of a file's (samples,) from `start_s`: a whole number of latents long, padded with zeros."""
    length = codec.latent_count(duration_s) * codec.samples_per_latent
    clip = samples[round(start_s * codec.sample_rate) :][:length]
    return F.pad(clip, (0, length - len(clip)))


def normalized(samples: Tensor) -> Tensor:
    return samples * (_PEAK / samples.abs().max())


@torch.no_grad()
def encode_file(
    file: MediaFile, parts: FrozenParts, settings: ExtractSettings, frame_batch: int
) -> Iterator[EncodedClip | SkippedInput]:
    """Yield each clip of a file with its arrays, or why it was left out. A faulty file never raises."""
    # One caption and one clip at a time: in a batch, the last bits of a result depend on its neighbours.
    text = parts.text.encode([file.caption])[0]
    try:
        yield from _encode_clips(file, text, parts, settings, frame_batch)
    except (ValueError, OSError, av.FFmpegError) as error:
        # The store must not depend on where the media lie.
        message = str(error).replace(str(file.path.absolute()), file.name).replace(str(file.path), file.name)
        yield SkippedInput(UNREADABLE, message if file.name in message else f"{file.name}: {message}")


def _has_video_and_sound(path: Path) -> tuple[bool, bool]:
    """Return whether a file has a picture, and whether it has sound. An .mp4 or .webm may hold sound alone."""
    with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, metadata_errors="ignore") as container:
        moving = any(not each.disposition & av.stream.Disposition.attached_pic for each in container.streams.video)
        return moving and path.suffix.lower() in VIDEO_SUFFIXES, bool(container.streams.audio)


def _encode_clips(
    file: MediaFile, text: Tensor, parts: FrozenParts, settings: ExtractSettings, frame_batch: int
) -> Iterator[EncodedClip | SkippedInput]:
    has_video, has_sound = _has_video_and_sound(file.path)
    if not has_sound:
        yield SkippedInput(NO_SOUND, file.name)
        return
    codec, duration_s = parts.codec, settings.duration_s
    samples = Audio.load(file.path, sample_rate=codec.sample_rate).samples
    peak = float(samples.abs().max())
    if not math.isfinite(peak):
        raise ValueError("it has samples that are not finite.")
    if peak < _SILENT_FILE:
        yield SkippedInput(SILENT, file.name)
        return
    length_s = len(samples) / codec.sample_rate
    video, starts_s = probe(file.path) if has_video else None, []
    for start_s in settings.starts_s(length_s if video is None else min(length_s, video.duration_s)):
        if clip_samples(samples, start_s, duration_s, codec).abs().max() < _SILENT_CLIP * peak:
            yield SkippedInput(SILENT, f"{file.name} at {start_s:g} s")
        else:
            starts_s.append(start_s)
    if settings.normalize:
        samples = normalized(samples)

    spans = [(start_s, duration_s) for start_s in starts_s]
    videos = None if video is None else video_features(video, parts, spans, batch_size=frame_batch)
    for start_s in starts_s:
        mean, std = codec.encode(clip_samples(samples, start_s, duration_s, codec)[None])
        arrays = {"mean": mean[0], "std": std[0], "text": text}
        if videos is not None:
            arrays["clip"], arrays["sync"] = next(videos)
        yield StoredClip(file.name, start_s, file.caption, has_video), {name: x.cpu() for name, x in arrays.items()}
