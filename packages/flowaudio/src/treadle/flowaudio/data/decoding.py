"""Cutting one file into clips: their samples, and the frames that the video encoders read."""

import errno
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
from torch import Tensor

from treadle.flowaudio.data.groups import SkippedInput
from treadle.flowaudio.data.media import MediaFile
from treadle.flowaudio.data.recording import Recording
from treadle.flowaudio.memory import naming_out_of_memory
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.interfaces import FrozenCodec
from treadle.flowaudio.parts.video_features import span_frames
from treadle.videotokenizer.video import VIDEO_SUFFIXES, probe

SILENT, NO_SOUND, UNREADABLE = "silent", "no sound", "unreadable"  # Stored, as the reasons for skipping.
_PEAK = 0.95
_SILENT_FILE = 1e-6
_SILENT_CLIP = 1e-3  # Of the file's own peak: 60 dB under it.
# These say nothing about a file. Stored as a reason to skip it, they would outlast the trouble.
_MACHINE_FAILURES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ESTALE)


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
class DecodedClip:
    """A clip that is ready to be encoded. `frames` holds those of the clip and the sync encoder, if there is video."""

    file: MediaFile
    start_s: float
    samples: Tensor
    frames: list[Tensor]


def clip_samples(
    recording: Recording, start_s: float, duration_s: float, codec: FrozenCodec, *, normalize: bool
) -> Tensor:
    """Return a recording's clip from `start_s`: a whole number of latents long, padded with zeros.

    With `normalize`, it is scaled by what brings the whole recording to the common peak.
    """
    gain = _PEAK / recording.measure()[0] if normalize else 1
    length = codec.latent_count(duration_s) * codec.samples_per_latent
    return recording.read(round(start_s * codec.sample_rate), length) * gain


def decode_file(
    file: MediaFile, path: Path, sound: Path, *, parts: FrozenParts, settings: ExtractSettings
) -> Iterator[DecodedClip | SkippedInput]:
    """Yield each clip of a file, or why it was left out. A faulty file never raises.

    Args:
        path: Where the file is on disk. `sound` is the same, unless the sound is stored apart.
    """
    try:
        with naming_out_of_memory(file, "the number of workers"):
            yield from _decode_clips(file, path, sound, parts, settings)
    except (ValueError, OSError, av.FFmpegError) as error:
        if number := _machine_failure(error):
            raise OSError(number, os.strerror(number), str(file)) from error
        # The store must not depend on where the media lie.
        message = getattr(error, "strerror", None) or str(error)
        message = message.replace(str(path.absolute()), file.name).replace(str(path), file.name)
        if file.sound:
            message = message.replace(str(sound), f"the sound member of {file.name}")
        yield SkippedInput(UNREADABLE, message if file.name in message else f"{file.name}: {message}", file.name)


def _machine_failure(error: BaseException | None) -> int | None:
    """Return the errno if an error or one behind it means that the machine is short of something."""
    while error is not None and getattr(error, "errno", None) not in _MACHINE_FAILURES:
        error = error.__cause__ or error.__context__
    return getattr(error, "errno", None)


def _has_video_and_sound(path: Path) -> tuple[bool, bool]:
    """Return whether a file has a picture, and whether it has sound. An .mp4 or .webm may hold sound alone."""
    with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, metadata_errors="ignore") as container:
        moving = any(not each.disposition & av.stream.Disposition.attached_pic for each in container.streams.video)
        return moving and path.suffix.lower() in VIDEO_SUFFIXES, bool(container.streams.audio)


def _decode_clips(
    file: MediaFile, path: Path, sound: Path, parts: FrozenParts, settings: ExtractSettings
) -> Iterator[DecodedClip | SkippedInput]:
    has_video, has_sound = _has_video_and_sound(path)
    if not (has_sound or file.sound):
        yield SkippedInput(NO_SOUND, file.name, file.name)
        return
    codec, duration_s = parts.codec, settings.duration_s
    recording = Recording(sound, codec.sample_rate)
    peak, length = recording.measure()
    if not peak.isfinite():
        raise ValueError("it has samples that are not finite.")
    if peak < _SILENT_FILE:
        yield SkippedInput(SILENT, file.name, file.name)
        return
    length_s = length / codec.sample_rate
    video, starts_s = probe(path) if has_video else None, []
    for start_s in settings.starts_s(length_s if video is None else min(length_s, video.duration_s)):
        samples = clip_samples(recording, start_s, duration_s, codec, normalize=False)
        if samples.abs().max() < _SILENT_CLIP * float(peak):
            yield SkippedInput(SILENT, f"{file.name} at {start_s:g} s", file.name)
        else:
            starts_s.append(start_s)

    spans = [(start_s, duration_s) for start_s in starts_s]
    frames = None if video is None else span_frames(video, (parts.clip, parts.sync), spans)
    for start_s in starts_s:
        samples = clip_samples(recording, start_s, duration_s, codec, normalize=settings.normalize)
        yield DecodedClip(file, start_s, samples, [] if frames is None else next(frames))
