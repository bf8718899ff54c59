"""Finding out what a file holds. Headers are often wrong about counts and rates, so the packets are counted."""

import os
import warnings
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from treadle.videotokenizer.video.clock import Clock, stored_packets
from treadle.videotokenizer.video.decoding import FORMATS_WITH_A_STATED_LENGTH, first_frame, upright_size
from treadle.videotokenizer.video.files import frame_files
from treadle.videotokenizer.video.images import image_format, needs_pillow, pillow_frames
from treadle.videotokenizer.video.opening import format_name, is_mpeg, open_video, sound_stream
from treadle.videotokenizer.video.playing import read_still
from treadle.videotokenizer.video.reader import Video, check_rate
from treadle.videotokenizer.video.seeking import Timeline

_DEFAULT_RATE = Fraction(25)
_LENGTH_SLACK_S = 0.15  # Audio padding and rounding make correct headers differ from their packets by about this.
_UNKNOWN_AVI_BYTES = 2**32 - 1  # An AVI that was written to a pipe states this size, and a made-up count.
_TAIL_BYTES = 32_768  # An MPEG stream may end with this much of padding and tables.


def probe(path: str | os.PathLike[str], *, folder_rate: float | Fraction = _DEFAULT_RATE) -> Video:
    """Open a video, an image or a folder of frames, and return a `Video` to read it with.

    Headers often misstate the number of frames and the frame rate, so this reads through the file and counts its
    packets. It decodes only one frame, except in an animated WebP or AVIF.

    Args:
        path: A file, or a folder of images of one size. The images are taken in natural order.
        folder_rate: The frames per second of a folder of frames. The default is 25.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is cut off, holds no picture, or has frames larger than `MAX_PIXELS`.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        check_rate(folder_rate)
        return _probe_folder(path, Fraction(folder_rate).limit_denominator(1001))
    if not needs_pillow(path):
        try:
            return _probe_with_ffmpeg(path)
        except ValueError:
            if image_format(path) is None:
                raise
    return _probe_with_pillow(path)  # It reads rarer kinds of image, and tells better what is wrong with one.


def _probe_with_ffmpeg(path: Path) -> Video:
    with open_video(path) as (container, stream):
        packets = _scan(path, container, stream)
        tick = stream.time_base or 1 / _DEFAULT_RATE
        stated_rate = stream.guessed_rate or stream.average_rate or _DEFAULT_RATE
        aspect = Fraction(stream.sample_aspect_ratio or 1)
        reorders = stream.codec_context.has_b_frames
        has_sound = bool(container.streams.audio)
        may_start_between_keyframes = is_mpeg(container)
    frame, orientation, bad_packets = first_frame(path)
    timeline = _timeline(packets, Fraction(tick), Fraction(stated_rate), reorders, frame.pts)
    if not packets.seekable:
        timeline = replace(timeline, keyframes=())
    if bad_packets and not may_start_between_keyframes:
        warnings.warn(f"{path} is damaged at its start, and is read from its first intact frame.", stacklevel=3)
    height, width = upright_size(frame, orientation)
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


def _probe_with_pillow(path: Path) -> Video:
    frames = [(frame.height, frame.width, frame.duration) for frame in pillow_frames(path)]
    *stamps, end = accumulate((duration_ms for _, _, duration_ms in frames), initial=0)
    timeline = Timeline(Fraction(1, 1000), tuple(stamps), end, keyframes=(), labelled=False)
    height, width, _ = frames[0]
    return Video(path, height, width, Fraction(1000 * len(frames), end), Fraction(1), False, timeline, _by_pillow=True)


def _probe_folder(folder: Path, rate: Fraction) -> Video:
    files = frame_files(folder)
    if not files:
        raise ValueError(f"{folder} is a folder with no images in it.")
    height, width = upright_size(*read_still(files[0]))
    timeline = Timeline(1 / rate, range(len(files)), len(files), keyframes=(), labelled=False)
    return Video(folder, height, width, rate, Fraction(1), False, timeline, _names=tuple(file.name for file in files))


@dataclass
class _PictureStamps:
    """The time stamps of the picture packets that will be shown, in stored order."""

    pts: list[int | None] = field(default_factory=list)
    dts: list[int | None] = field(default_factory=list)
    key_pts: set[int | None] = field(default_factory=set)
    last_duration: int = 0
    seekable: bool = True  # Whether the stamps after a seek would tell where it arrived.


def _scan(path: Path, container: InputContainer, stream: VideoStream) -> _PictureStamps:
    packets = _PictureStamps()
    clock = Clock(path, container)
    end_s = 0.0
    newest = None
    ends_in_half_a_packet = False
    played, played_bytes = (stream, sound_stream(container)), 0
    for packet in stored_packets(container):
        ends_in_half_a_packet = packet.is_corrupt
        if packet.stream in played:
            played_bytes = max(played_bytes, (packet.pos or 0) + packet.size)
        is_picture = packet.stream.index == stream.index
        if is_picture:
            clock.steady(packet)
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.time_base:
            end_s = max(end_s, (stamp + (packet.duration or 0)) * float(packet.time_base))
        if not is_picture or _is_hidden(packet):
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
    # A stamp may recur in joined recordings. AVI's stamps count packets: past a lost one, they differ from its index.
    lost_a_packet = format_name(container) == "avi" and (packets.dts[-1] or 0) + 1 < stream.frames
    packets.seekable = not clock.jumps and not lost_a_packet
    stated_s = _stated_length_s(path, container, stream)
    frame_s = end_s / len(packets.pts)
    if ends_in_half_a_packet or stated_s > end_s + frame_s + _LENGTH_SLACK_S:
        claim = f" of the {stated_s:.2f} s that it declares" if stated_s > end_s else ""
        raise ValueError(f"{path} is cut off or damaged: it ends after {end_s:.2f} s{claim}.")
    size = container.size or 0
    if format_name(container) == "mpegts" and size - played_bytes > max(size / 10, _TAIL_BYTES):
        warnings.warn(
            f"Only the first {played_bytes / size:.0%} of {path} is read. The rest is damaged, or is another "
            "recording with tracks of its own: read that as a separate file.",
            stacklevel=4,
        )
    return packets


def _is_hidden(packet: "av.Packet[VideoStream]") -> bool:
    """Tell whether a frame is only there to predict others from: it is edited out, or lacks VP8's "show" bit."""
    return packet.is_discard or (packet.stream.codec_context.name == "vp8" and not memoryview(packet)[0] & 0x10)


def _stated_length_s(path: Path, container: InputContainer, stream: VideoStream) -> float:
    """Return the length in the header, or 0 for formats whose length FFmpeg only estimates."""
    name = format_name(container)
    if name == "avi" and stream.time_base:
        # The count includes empty frames at the end, which FFmpeg passes over. The size in bytes tells a whole file.
        with path.open("rb") as file:
            stated_bytes = int.from_bytes(file.read(8)[4:], "little")
        if stated_bytes + 8 == container.size or stated_bytes == _UNKNOWN_AVI_BYTES:
            return 0.0
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / 1e6 if name in FORMATS_WITH_A_STATED_LENGTH else 0.0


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
    if first_pts is not None and first_pts <= stamps[-1] and (labelled or first_pts in packets.key_pts):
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
