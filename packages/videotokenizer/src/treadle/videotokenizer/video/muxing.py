"""Giving a video new sound without touching its picture."""

import io
import logging
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.stream import VideoStream

from treadle.videotokenizer.video.clock import Clock, shift_packet
from treadle.videotokenizer.video.images import image_format
from treadle.videotokenizer.video.opening import format_name, has_separate_alpha, open_video
from treadle.videotokenizer.video.reader import Video
from treadle.videotokenizer.video.sound import Interleaver, Packets, Samples, new_track
from treadle.videotokenizer.video.writer import VideoWriter, open_output, video_format

log = logging.getLogger(__name__)

_MAX_SAMPLE_RATE = 768_000


def check_add_sound(video: Video, path: str | os.PathLike[str]) -> None:
    """Check that `add_sound` can write this video to `path`, before you spend time on making the sound.

    Raises:
        ValueError: If `path` is not a video's name, or if its format cannot hold the picture as it is and `.mkv` can.
    """
    path = Path(path)
    if not _can_copy(video, video_format(path)) and _can_copy(video, "matroska"):
        raise ValueError(f"A {path.suffix} file cannot hold the picture of {video.path} as it is. Write a .mkv file.")


def add_sound(
    video: Video, path: str | os.PathLike[str], samples: Samples, sample_rate: int, *, duration_s: float | None = None
) -> None:
    """Write a copy of a video with new sound, without encoding its picture again.

    The picture keeps its timing, rotation and other tags. If neither the output format nor `.mkv` can hold the picture
    as it is, the picture is encoded again, with a warning. The file appears only when it is complete.

    Args:
        video: The video, from `probe`. Its own sound is left out.
        path: The file to write. The sound is AAC in `.mp4` and `.mov`, FLAC in `.mkv`, and Opus in `.webm`.
        samples: (channels, samples) or (samples,), in [-1, 1]. The sound starts at the first frame, and is cut or
            padded with silence to the picture's length.
        sample_rate: The sample rate of `samples`, from 1 to 768,000 Hz.
        duration_s: Cut the picture and the sound to this many seconds. The picture can run a few frames over, because
            frames that the kept ones are predicted from must stay.

    Raises:
        ValueError: If the output format cannot hold the picture as it is, but `.mkv` can.
    """
    path = Path(path)
    can_copy = _can_copy(video, video_format(path))
    if not can_copy:
        check_add_sound(video, path)
    samples = np.atleast_2d(samples)
    if samples.ndim != 2 or not np.isfinite(samples).all():
        raise ValueError(f"Sound must be finite and shaped (channels, samples); this is shaped {samples.shape}.")
    if not 1 <= sample_rate <= _MAX_SAMPLE_RATE:
        raise ValueError(f"sample_rate must be from 1 to {_MAX_SAMPLE_RATE:,} Hz, not {sample_rate}.")
    if duration_s is not None and not duration_s > 0:
        raise ValueError(f"duration_s must be positive, not {duration_s}.")
    length_s = video.duration_s if duration_s is None else min(duration_s, video.duration_s)
    if not can_copy:
        _encode_again(video, path, samples, sample_rate, length_s)
        return
    needed = _packets_before(video, length_s)
    with open_video(video.path) as (source, old), open_output(path, video_format(path)) as output:
        picture = _add_copy(output, source, old)
        sound = Interleaver(output, new_track(output, samples, sample_rate, length_s))
        for packet in islice(_packets(video, source), needed):
            sound.advance(float((packet.pts or 0) * packet.time_base))
            packet.stream = picture
            output.mux(packet)
        sound.advance(float("inf"))


def _add_copy(output: OutputContainer, source: InputContainer, old: VideoStream) -> VideoStream:
    """Add a stream that describes the picture as `old` does."""
    picture = output.add_stream_from_template(old, opaque=True)
    if old.sample_aspect_ratio:
        picture.codec_context.sample_aspect_ratio = old.sample_aspect_ratio
    if has_separate_alpha(old):
        picture.metadata["alpha_mode"] = "1"
    # Apple's players need HEVC to stay "hvc1", and ProRes's tag names its profile. AVI's and MPEG's tags are their own.
    tag_matters = format_name(source) == "mov" or old.codec_context.name == "prores"
    if tag_matters and _takes_stream(output.format.name, old, with_tag=True):
        picture.codec_context.codec_tag = old.codec_context.codec_tag
    return picture


def _packets(video: Video, source: InputContainer) -> Iterator["av.Packet[VideoStream]"]:
    """Yield the picture's packets in stored order, timed from its first frame."""
    key_pts = math.inf
    for packet in Clock(video.path, source).packets():
        shift_packet(packet, -video.start_s)
        if packet.pts is None:
            packet.pts = packet.dts
        if packet.is_keyframe and packet.pts is not None:
            key_pts = min(key_pts, packet.pts)
        # A recording that starts between keyframes has frames before its first keyframe, which cannot be decoded.
        if packet.pts is None or packet.is_discard or packet.pts >= min(0, key_pts):
            yield packet


def _packets_before(video: Video, length_s: float) -> int:
    """Return how many packets, in stored order, it takes to show the first `length_s` seconds."""
    needed = 0
    with open_video(video.path) as (source, _):
        for count, packet in enumerate(_packets(video, source), 1):
            if packet.pts is None or packet.pts * packet.time_base < length_s - 1e-6:
                needed = count
    return needed


def _can_copy(video: Video, output_format: str) -> bool:
    """Tell whether a file of this format can hold the picture's packets, and would show just the same frames."""
    if video.path.is_dir() or video.frames == 1 or image_format(video.path):
        return False
    is_mp4 = output_format in ("mov", "mp4")
    with open_video(video.path) as (source, picture):
        if not _takes_stream(output_format, picture):
            return False
        if is_mp4:
            is_raw = picture.codec_context.name == "rawvideo" and format_name(source) != "mov"
            if has_separate_alpha(picture) or is_raw:  # The muxer takes these, but they do not come back.
                return False
        else:  # PyAV cannot give Matroska the pixels' shape, so that must be in the packets.
            shown, coded = picture.sample_aspect_ratio, picture.codec_context.sample_aspect_ratio
            if not math.isclose(shown or 1, coded or 1, rel_tol=0.01):
                return False
        return _can_keep_timing(video, source, is_mp4=is_mp4)


def _can_keep_timing(video: Video, source: InputContainer, *, is_mp4: bool) -> bool:
    """Tell whether the stamps are whole and in order, as muxers demand, and no edited-out frame would come back."""
    previous_dts = -math.inf
    for packet in _packets(video, source):
        if packet.pts is None:
            return False
        if packet.dts is not None:
            if not previous_dts <= packet.dts <= packet.pts or (is_mp4 and previous_dts == packet.dts):
                return False
            previous_dts = packet.dts
        time_s = float(packet.pts * packet.time_base)
        # MP4's edit list hides what comes before 0. Nothing hides a frame after that.
        if (time_s < 0 and not is_mp4) or (packet.is_discard and 0 <= time_s < video.duration_s - 1e-6):
            return False
    return True


def _takes_stream(output_format: str, picture: VideoStream, *, with_tag: bool = False) -> bool:
    with av.open(io.BytesIO(), "w", format=output_format) as trial:
        try:
            copy = trial.add_stream_from_template(picture, opaque=True)
            if with_tag:
                copy.codec_context.codec_tag = picture.codec_context.codec_tag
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
