import math
import os
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from treadle.flowaudio.sound.audio import Audio, stream_audio, write_unclipped
from treadle.videotokenizer.video import Video, VideoWriter, add_sound, check_add_sound, probe

_RESAMPLER_REACH_S = 1.0


def save_video(
    video: Video | str | os.PathLike[str], audio: Audio, path: str | os.PathLike[str], *, mix: bool = False
) -> None:
    """Write a video with `audio` as its sound. The file appears whole or not at all.

    The picture is copied without being encoded again. If the sound is shorter than the video, the picture ends with the
    sound. A still image is shown for as long as the sound lasts.

    Args:
        video: The path of a video, of a folder of frames or of a still image, or a `Video`.
        audio: The sound, which starts with the first frame. It is turned down if it would clip.
        path: The file to write: `.mp4`, `.m4v`, `.mov`, `.mkv` or `.webm`.
        mix: Add `audio` to the video's own sound instead of replacing it. The video's sound keeps its channels.

    Raises:
        ValueError: The container of `path` cannot hold the picture's codec.
    """
    source = video if isinstance(video, Video) else probe(video)
    check_add_sound(source, path)
    if mix:
        audio = mixed_with(audio, source)
    with TemporaryDirectory() as scratch:
        if source.frames == 1:
            source = _still_as_video(source, audio.duration_s, Path(scratch, f"still{Path(path).suffix}"))
        # A sample short of the picture is only rounding, and must not cost it its last frame.
        length_s = audio.duration_s + 1 / audio.sample_rate
        duration_s = audio.duration_s if length_s < source.duration_s else None

        def write(sound: Audio, file: Path) -> None:
            add_sound(source, file, sound.samples.numpy(), sound.sample_rate, duration_s=duration_s)

        write_unclipped(audio, path, write)


def mixed_with(new: Audio, video: Video) -> Audio:
    """Return `new` added to the first two channels (front left and right) of the video's own sound, if it has any."""
    if not video.has_sound:
        return new
    old = _start_of(video.path, new.duration_s + _RESAMPLER_REACH_S)
    rate = max(new.sample_rate, old.sample_rate)
    added, kept = (torch.atleast_2d(audio.resample(rate).samples) for audio in (new, old))
    total = torch.zeros(max(len(added), len(kept)), added.shape[1])
    total[: len(kept), : kept.shape[1]] = kept[:, : added.shape[1]]
    total[: max(2, len(added))] += added
    return Audio(total.squeeze(0), rate)


def _start_of(path: Path, duration_s: float) -> Audio:
    """Read at least `duration_s` of a file's sound, if it has that much, and not the hours that may follow."""
    pieces: list[Audio] = []
    for piece in stream_audio(path, mono=False):
        pieces.append(piece)
        if (duration_s := duration_s - piece.duration_s) <= 0:
            break
    return Audio(torch.cat([piece.samples for piece in pieces], dim=-1), pieces[0].sample_rate)


def _still_as_video(still: Video, duration_s: float, path: Path) -> Video:
    frames = max(2, math.ceil(duration_s))
    # Even sides, because many players refuse H.264 with odd ones.
    height, width = (max(2, side // 2 * 2) for side in still.scaled(min(still.height, still.width, 1080)))
    picture = still.clip(size=(height, width))
    with VideoWriter(path, rate=frames / Fraction(max(1, round(1000 * duration_s)), 1000)) as writer:
        for _ in range(frames):
            writer.write(picture)
    return probe(path)
