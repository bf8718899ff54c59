"""Opening files with FFmpeg, and choosing the tracks that a player would."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

Track = TypeVar("Track", AudioStream, VideoStream)

MAX_PIXELS = 8192 * 8192
"""The number of pixels in the largest frame that is read or written: 8192×8192."""

# FFmpeg decodes a frame while it opens some files, so it must know the limit too. A "%d" in a name is not a pattern.
_OPEN_OPTIONS = {"max_pixels": str(MAX_PIXELS), "pattern_type": "none", "protocol_whitelist": "file"}
_TEXT_CODECS = {"ansi", "bintext", "idf", "xbin"}  # FFmpeg would play a text file as a video of a terminal.


def check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{path}: frames of {width}x{height} are past the limit of {MAX_PIXELS:,} pixels (8192x8192).")


def open_media(path: Path) -> InputContainer:
    """Open a file for reading. One that is missing or forbidden raises an ordinary OSError."""
    path.open("rb").close()
    # An absolute path cannot be mistaken for a protocol such as "concat:".
    return av.open(str(path.absolute()), options=_OPEN_OPTIONS, metadata_errors="replace")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open the picture stream of a file. FFmpeg's errors, here or in the block, become one that names the file."""
    if not path.stat().st_size:
        raise ValueError(f"{path} is cut off: it is empty.")
    try:
        with open_media(path) as container:
            stream = picture_stream(container)
            if stream is None or (stream.codec_context and stream.codec_context.name in _TEXT_CODECS):
                raise ValueError(f"{path} holds no video or image.")
            if stream.codec_context is None:
                raise ValueError(f"{path} uses a video codec that FFmpeg cannot decode.")
            # FFmpeg looks at an MPEG stream's first few seconds only, and its first keyframe may come later.
            if not stream.width and not is_mpeg(container):
                raise ValueError(f"{path} is damaged, or its frames are past the limit of {MAX_PIXELS:,} pixels.")
            check_size(path, stream.height, stream.width)
            yield container, stream
    except MemoryError:  # FFmpeg's is an `FFmpegError` too, but no fault of the file.
        raise
    except av.FFmpegError as error:
        raise ValueError(f"{path} is cut off, damaged or not a video ({error.strerror}).") from error


def picture_stream(container: InputContainer) -> VideoStream | None:
    """Return the picture that a player shows. Cover art is none."""
    return _default(each for each in container.streams.video if not each.disposition & Disposition.attached_pic)


def sound_stream(container: InputContainer) -> AudioStream | None:
    """Return the sound that a player plays."""
    return _default(container.streams.audio)


def _default(streams: Iterable[Track]) -> Track | None:
    """Of the tracks that can be decoded, return the first that is marked as the default, or else the first."""
    return max(
        streams,
        key=lambda each: (each.codec_context is not None, bool(each.disposition & Disposition.default)),
        default=None,
    )


def format_name(container: InputContainer) -> str:
    """Return FFmpeg's name for a family of formats: "mov" includes MP4, and "matroska" includes WebM."""
    return container.format.name.split(",")[0]


def is_mpeg(container: InputContainer) -> bool:
    """Tell whether a file is an MPEG stream. Such a one may begin anywhere, and others may be appended to it."""
    return format_name(container).startswith("mpeg")


def has_separate_alpha(stream: VideoStream) -> bool:
    """Tell whether this is VP8 or VP9 with transparency, which Matroska keeps beside each packet."""
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return stream.codec_context.name in ("vp8", "vp9") and tags.get("alpha_mode") == "1"
