"""Giving a video new sound without touching its picture."""

import io
import logging
import os
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from treadle.videotokenizer.video.decoding import open_video
from treadle.videotokenizer.video.reader import Video
from treadle.videotokenizer.video.sound import Interleaver, Packets, Samples, new_track
from treadle.videotokenizer.video.writer import VideoWriter, open_output, video_format

log = logging.getLogger(__name__)


def check_add_sound(video: Video, path: str | os.PathLike[str]) -> None:
    """Raise now the ValueError that `add_sound` would raise if `path`'s format cannot hold this picture."""
    path = Path(path)
    if not _can_copy(video, video_format(path)) and _can_copy(video, "matroska"):
        raise ValueError(f"A {path.suffix} file cannot hold the picture of {video.path} as it is. Write a .mkv file.")


def add_sound(
    video: Video, path: str | os.PathLike[str], samples: Samples, sample_rate: int, *, duration_s: float | None = None
) -> None:
    """Write `video` to `path` with `samples` as its only sound. The file appears whole or not at all.

    `samples` is (channels, samples) or (samples,), in [-1, 1], and starts with the first frame. It is cut or padded
    with silence to the picture's length. The picture's packets are copied, with their rotation and timing. `duration_s`
    cuts both short; frames that the kept ones are predicted from stay, so the picture can run a few frames over.

    The suffix picks the sound's codec: AAC in `.mp4` and `.mov`, FLAC in `.mkv`, Opus in `.webm`. A picture that
    not even `.mkv` can take as it is (a folder of frames, or a codec such as Cinepak) is encoded again, with a warning.
    """
    path = Path(path)
    check_add_sound(video, path)
    samples = np.atleast_2d(samples)
    if samples.ndim != 2 or not np.isfinite(samples).all():
        raise ValueError(f"Sound must be finite and shaped (channels, samples); this is shaped {samples.shape}.")
    length_s = video.duration_s if duration_s is None else min(duration_s, video.duration_s)
    if not _can_copy(video, video_format(path)):
        _encode_again(video, path, samples, sample_rate, length_s)
        return
    needed = _packets_before(video, length_s)
    with open_video(video.path) as (source, old), open_output(path, video_format(path)) as output:
        picture = output.add_stream_from_template(old, opaque=True)
        if old.sample_aspect_ratio:
            picture.codec_context.sample_aspect_ratio = old.sample_aspect_ratio
        sound = Interleaver(output, new_track(output, samples, sample_rate, length_s))
        packets = (packet for packet in source.demux(old) if packet.size)
        for packet in islice(packets, needed):
            shift = round(video.start_s / packet.time_base)
            packet.pts = None if packet.pts is None else packet.pts - shift
            packet.dts = None if packet.dts is None else packet.dts - shift
            if packet.pts is None and packet.dts is None:
                raise ValueError(f"{video.path} has frames with no time stamps, so its picture cannot be copied.")
            if packet.pts is None:
                packet.pts = packet.dts
            sound.advance(float((packet.pts or 0) * packet.time_base))
            packet.stream = picture
            output.mux(packet)
        sound.advance(float("inf"))


def _packets_before(video: Video, length_s: float) -> int:
    """Return how many packets, in stored order, it takes to show the first `length_s` seconds."""
    needed = 0
    with open_video(video.path) as (source, stream):
        for count, packet in enumerate((packet for packet in source.demux(stream) if packet.size), 1):
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is None or stamp * packet.time_base < video.start_s + length_s - 1e-6:
                needed = count
    return needed


def _can_copy(video: Video, format_name: str) -> bool:
    if video.path.is_dir() or video.frames == 1:
        return False
    with open_video(video.path) as (_, picture), av.open(io.BytesIO(), "w", format=format_name) as trial:
        try:
            trial.add_stream_from_template(picture, opaque=True)
            trial.start_encoding()
        except (ValueError, av.FFmpegError):
            return False
    return True


def _encode_again(video: Video, path: Path, samples: Samples, sample_rate: int, length_s: float) -> None:
    class WriterWithSound(VideoWriter):
        def _sound_track(self, output: OutputContainer) -> Packets:
            return new_track(output, samples, sample_rate, length_s)

    log.warning("The picture of %s cannot be copied into a %s file, so it is encoded again.", video.path, path.suffix)
    with WriterWithSound(path, rate=video.rate, times_s=video.times_s, pixel_aspect=video.pixel_aspect) as writer:
        for frames in islice(video.chunks(1), int((video.times_s < length_s).sum())):
            writer.write(frames)
