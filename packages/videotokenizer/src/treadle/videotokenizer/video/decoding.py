"""Decoding a picture's packets, and turning its frames into upright RGB."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideDataType
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from treadle.videotokenizer.video.clock import Clock
from treadle.videotokenizer.video.images import may_be_cut_jpeg
from treadle.videotokenizer.video.opening import MAX_PIXELS, check_size, format_name, has_separate_alpha, open_video

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # Height, then width.
Orientation = tuple[bool, bool, bool]  # Whether to transpose a frame, then flip it top to bottom, then left to right.

UPRIGHT: Orientation = (False, False, False)
FORMATS_WITH_A_STATED_LENGTH = {"avi", "flv", "matroska", "mov"}
_RESIZE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def open_decoder(stream: VideoStream) -> VideoCodecContext:
    decoder = stream.codec_context
    if has_separate_alpha(stream):  # FFmpeg's own decoders leave it out.
        name = "libvpx" if decoder.name == "vp8" else "libvpx-vp9"
        decoder = cast(VideoCodecContext, av.CodecContext.create(name, "r"))
        decoder.colorspace, decoder.color_range = stream.codec_context.colorspace, stream.codec_context.color_range
    if decoder.name == "h264":  # With more threads it does not patch up a damaged frame, and shows stale memory.
        decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    return decoder


def decode(path: Path, container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame | None]:
    """Yield the frames from the start, with steady stamps, and None for each packet that the decoder refuses."""
    decoder = open_decoder(stream)
    if may_be_cut_jpeg(path):  # FFmpeg would fill the missing rows, and report nothing.
        decoder.options["err_detect"] = "explode"
    packets = Clock(path, container).packets()
    packet = next(packets, None)
    while packet is not None:
        following = next(packets, None)
        frames = _decode_packet(decoder, packet)
        if following is None:
            frames += _decode_packet(decoder, None)
            broken = any(frame is None or (frame.is_corrupt and frame.pts == packet.pts) for frame in frames)
            if broken and format_name(container) not in FORMATS_WITH_A_STATED_LENGTH:
                raise ValueError(f"{path} is cut off or damaged: its last frame is broken.")
        yield from frames
        packet = following


def _decode_packet(decoder: VideoCodecContext, packet: "av.Packet[VideoStream] | None") -> list[av.VideoFrame | None]:
    try:
        frames = decoder.decode(packet)
    except MemoryError:  # The packet may be intact, so no other frame may stand in for it.
        raise
    except av.FFmpegError:
        return [None]
    # Codecs whose frames stand alone do not patch one up: its damaged part is whatever the memory held.
    return [None if frame.is_corrupt and decoder.codec.intra_only else frame for frame in frames]


def first_frame(path: Path) -> tuple[av.VideoFrame, Orientation, int]:
    """Return the first frame that can be decoded, how to turn it upright, and how many bad packets came before it."""
    with open_video(path) as (container, stream):
        for bad_packets, frame in enumerate(decode(path, container, stream)):
            if frame is not None:
                is_png = stream.codec_context.name in ("png", "apng")
                return frame, _orientation(_without_profile(frame) if is_png else frame), bad_packets
    raise ValueError(f"{path} is damaged: it has no frame that can be decoded.")


def upright_size(frame: av.VideoFrame, orientation: Orientation) -> Size:
    return (frame.width, frame.height) if orientation[0] else (frame.height, frame.width)


def _without_profile(frame: av.VideoFrame) -> av.VideoFrame:
    """Drop the ICC profile. A PNG's has a name, which `side_data` in PyAV 18 frees twice, and the process crashes."""
    graph = av.filter.Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base),
        graph.add("sidedata", f"mode=delete:type={SideDataType.ICC_PROFILE.value}"),
        graph.add("buffersink"),
    ).configure()
    graph.push(frame)
    return cast(av.VideoFrame, graph.pull())


def _orientation(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, which holds a phone's rotation and a photo's EXIF orientation alike."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    # A stored pixel (x, y) is shown at (a·x + c·y, b·x + d·y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (False, d < 0, a < 0) if abs(a) >= abs(b) else (True, b < 0, c < 0)


class RGBConverter:
    """Converts a file's frames to upright RGB of one size. It keeps the scaler's tables, which are slow to build."""

    def __init__(self, path: Path, height: int, width: int) -> None:
        if min(height, width) < 1:
            raise ValueError(f"Frames cannot be resized to {width}x{height}.")
        check_size(path, height, width)
        self._size = (height, width)
        self._scaler = VideoReformatter()

    def __call__(self, frame: av.VideoFrame, orientation: Orientation) -> Pixels:
        transpose, flip_rows, flip_columns = orientation
        height, width = self._size[::-1] if transpose else self._size
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            frame = _over_black(frame)
        resize = None if (height, width) == (frame.height, frame.width) else _RESIZE
        rgb = self._scaler.reformat(frame, width, height, "rgb24", interpolation=resize, threads=1).to_ndarray()
        if transpose:
            rgb = rgb.transpose(1, 0, 2)
        return cast(Pixels, np.ascontiguousarray(rgb[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]))


def _over_black(frame: av.VideoFrame) -> av.VideoFrame:
    """Blend by alpha: the colour stored under a transparent pixel is arbitrary."""
    rgba = frame.to_ndarray(format="rgba").astype(np.uint16)
    return av.VideoFrame.from_ndarray(((rgba[..., :3] * rgba[..., 3:] + 127) // 255).astype(np.uint8), format="rgb24")
