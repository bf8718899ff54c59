"""Finding out what a file holds. Headers are often wrong about counts and rates, so the packets are counted."""

import os
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from av.container import InputContainer
from av.video.stream import VideoStream

from treadle.videotokenizer.video.decoding import first_frame, open_video
from treadle.videotokenizer.video.files import frame_files
from treadle.videotokenizer.video.reader import Video
from treadle.videotokenizer.video.seeking import Timeline

_DEFAULT_RATE = Fraction(25)
_FORMATS_WITH_A_STATED_LENGTH = {"mov", "matroska", "flv"}
_LENGTH_SLACK_S = 0.15  # Audio padding and rounding make correct headers differ from their packets by about this.


def probe(path: str | os.PathLike[str], *, folder_rate: float | Fraction = _DEFAULT_RATE) -> Video:
    """Describe a video, a still, or a folder of frames (taken in natural order, at `folder_rate` a second).

    This reads through the file but decodes one frame only. It raises ValueError for a file that is cut off, holds no
    picture, or has frames past `MAX_PIXELS`.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        return _probe_folder(path, Fraction(folder_rate).limit_denominator(1001))
    with open_video(path) as (container, stream):
        packets = _scan(path, container, stream)
        tick = stream.time_base or 1 / _DEFAULT_RATE
        stated_rate = stream.guessed_rate or stream.average_rate or _DEFAULT_RATE
        aspect = Fraction(stream.sample_aspect_ratio or 1)
        reorders = stream.codec_context.has_b_frames
        has_sound = bool(container.streams.audio)
    frame, orientation, (height, width) = first_frame(path)
    timeline = _timeline(packets, Fraction(tick), Fraction(stated_rate), reorders, frame.pts)
    return Video(
        path=path,
        height=height,
        width=width,
        rate=_mean_rate(timeline, Fraction(stated_rate)),
        pixel_aspect=1 / aspect if orientation[0] else aspect,
        has_sound=has_sound,
        _timeline=timeline,
        _orientation=orientation,
    )


def _probe_folder(folder: Path, rate: Fraction) -> Video:
    files = frame_files(folder)
    if not files:
        raise ValueError(f"{folder} is a folder with no images in it.")
    if rate <= 0:
        raise ValueError(f"The frame rate must be positive, not {rate}.")
    _, _, (height, width) = first_frame(files[0])
    timeline = Timeline(1 / rate, range(len(files)), len(files), keyframes=(), labelled=False)
    return Video(folder, height, width, rate, Fraction(1), False, timeline, _names=tuple(file.name for file in files))


@dataclass
class _PictureStamps:
    """The time stamps of the picture packets that will be shown, in stored order."""

    pts: list[int | None] = field(default_factory=list)
    dts: list[int | None] = field(default_factory=list)
    key_pts: set[int | None] = field(default_factory=set)
    last_duration: int = 0


def _scan(path: Path, container: InputContainer, stream: VideoStream) -> _PictureStamps:
    packets = _PictureStamps()
    end_s = 0.0
    newest = None
    ends_in_half_a_packet = False
    for packet in container.demux():
        if not packet.size:
            continue
        ends_in_half_a_packet = packet.is_corrupt
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.time_base:
            end_s = max(end_s, (stamp + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index != stream.index or packet.is_discard:
            continue
        packets.pts.append(packet.pts)
        packets.dts.append(packet.dts)
        if packet.is_keyframe:
            packets.key_pts.add(packet.pts)
        if stamp is not None and (newest is None or stamp >= newest):
            newest, packets.last_duration = stamp, packet.duration or 0
    if container.format.name == "mpeg" and len(set(packets.pts)) < len(packets.pts):
        # This format stamps only some frames. FFmpeg guesses the rest, and a repeat shows that it guessed wrong.
        packets.pts = packets.dts = [None] * len(packets.pts)
    if not packets.pts:
        raise ValueError(f"{path} has no frames.")
    stated_s = _stated_length_s(container, stream)
    frame_s = end_s / len(packets.pts)
    if ends_in_half_a_packet or stated_s > end_s + frame_s + _LENGTH_SLACK_S:
        claim = f" of the {stated_s:.2f} s that it declares" if stated_s > end_s else ""
        raise ValueError(f"{path} is cut off: it ends after {end_s:.2f} s{claim}.")
    return packets


def _stated_length_s(container: InputContainer, stream: VideoStream) -> float:
    """Return the length in the header, or 0 for formats whose length FFmpeg only estimates."""
    name = container.format.name.split(",")[0]
    if name == "avi" and stream.time_base:
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / 1e6 if name in _FORMATS_WITH_A_STATED_LENGTH else 0.0


def _timeline(
    packets: _PictureStamps, tick: Fraction, rate: Fraction, reorders: bool, first_pts: int | None
) -> Timeline:
    pts = [stamp for stamp in packets.pts if stamp is not None]
    dts = [stamp for stamp in packets.dts if stamp is not None]
    count = len(packets.pts)
    stamps = sorted(pts if len(pts) == count else dts)
    if len(stamps) < count or (count > 1 and stamps[0] == stamps[-1]):  # A raw stream, or one stamped now and then.
        start, gap = first_pts or 0, max(1, round(1 / (rate * tick)))
        return Timeline(tick, range(start, start + count * gap, gap), start + count * gap, keyframes=(), labelled=False)
    # Some muxers stamp reordered frames in stored order. The set of times is right, but not which frame has which.
    labelled = len(pts) == count and not (reorders and pts == stamps)
    if labelled and first_pts is not None and first_pts <= stamps[-1]:
        # A recording that starts between keyframes opens with frames that cannot be decoded.
        stamps = [stamp for stamp in stamps if stamp >= first_pts]
    keyframes = tuple(index for index, stamp in enumerate(stamps) if stamp in packets.key_pts)
    gaps = {after - before for before, after in pairwise(stamps)}
    last = packets.last_duration or (stamps[-1] - stamps[-2] if gaps else 0) or max(1, round(1 / (rate * tick)))
    if len(gaps) == 1:
        return Timeline(tick, range(stamps[0], stamps[-1] + 1, gaps.pop()), stamps[-1] + last, keyframes, labelled)
    return Timeline(tick, tuple(stamps), stamps[-1] + last, keyframes, labelled)


def _mean_rate(timeline: Timeline, stated: Fraction) -> Fraction:
    """Return the stated rate where the stamps bear it out to half a frame, else frames over duration."""
    duration_s = (timeline.end - timeline.stamps[0]) * timeline.tick
    frames = len(timeline.stamps)
    return stated if abs(duration_s * stated - frames) < 0.5 else (frames / duration_s).limit_denominator(1001)
