"""Opening files with FFmpeg, and turning its frames into upright RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # Height, then width.
Orientation = tuple[bool, bool, bool]  # Whether to transpose a frame, then flip it top to bottom, then left to right.

MAX_PIXELS = 8192 * 8192
"""The largest frame that is read or written."""

# FFmpeg decodes a frame while it opens some files, so it must know the limit too. A "%d" in a name is not a pattern.
_OPEN_OPTIONS = {"max_pixels": str(MAX_PIXELS), "pattern_type": "none", "protocol_whitelist": "file"}
_TEXT_CODECS = {"ansi", "bintext", "idf", "xbin"}  # FFmpeg would play a text file as a video of a terminal.
_RESIZE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{path}: frames of {width}x{height} are past the limit of {MAX_PIXELS:,} pixels (8192x8192).")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open the picture stream of a file. FFmpeg's errors, here or in the block, become one that names the file."""
    try:
        # An absolute path cannot be mistaken for a protocol such as "concat:".
        with av.open(str(path.absolute()), options=_OPEN_OPTIONS, metadata_errors="replace") as container:
            streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
            if not streams or (streams[0].codec_context and streams[0].codec_context.name in _TEXT_CODECS):
                raise ValueError(f"{path} holds no video or image.")
            stream = streams[0]
            if stream.codec_context is None:
                raise ValueError(f"{path} uses a video codec that FFmpeg cannot decode.")
            if not stream.width:
                raise ValueError(f"{path} is damaged, or its frames are past the limit of {MAX_PIXELS:,} pixels.")
            check_size(path, stream.height, stream.width)
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise ValueError(f"{path} is cut off, damaged or not a video ({error.strerror}).") from error


def first_frame(path: Path) -> tuple[av.VideoFrame, Orientation, Size]:
    """Return a file's first frame, how to turn it upright, and its size once upright."""
    with open_video(path) as (container, stream):
        for frame in container.decode(stream):
            orientation = _orientation(frame)
            return frame, orientation, (frame.width, frame.height) if orientation[0] else (frame.height, frame.width)
    raise ValueError(f"{path} has no frame that can be decoded.")


def _orientation(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, which holds a phone's rotation and a photo's EXIF orientation alike."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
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
