"""The images that Pillow reads, because FFmpeg refuses them or reads them wrongly."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps, ImageSequence

from treadle.videotokenizer.video.opening import check_size, open_media

_SIGNATURES = {
    "JPEG": (0, (b"\xff\xd8\xff",)),
    "PNG": (0, (b"\x89PNG",)),
    "BMP": (0, (b"BM",)),
    "TIFF": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    "WEBP": (8, (b"WEBP",)),
    "AVIF": (4, (b"ftypavif", b"ftypavis")),
    "HEIC": (4, (b"ftypheic", b"ftypheix", b"ftypmif1")),
}
_HEADER_BYTES = 4096
_TIFF_COMPRESSION, _TIFF_COLOUR_MODEL = 259, 262  # Tags.
_TIFF_JPEG, _TIFF_YCBCR = (6, 7), 6  # Their values.
_STILL_MS = 40  # As FFmpeg times a still.
_UNTIMED_FRAME_MS = 100  # As browsers play an animation that gives no times.


def image_format(path: Path) -> str | None:
    """Return the kind of image that a file is by its first bytes, whatever its name; None for GIF and for video."""
    header = _header(path)
    return next((name for name, (at, starts) in _SIGNATURES.items() if header.startswith(starts, at)), None)


def may_be_cut_jpeg(path: Path) -> bool:
    """Tell whether a file is a JPEG that does not end with the closing marker. Phones also append data to theirs."""
    if image_format(path) != "JPEG":
        return False
    with path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() != b"\xff\xd9"


def needs_pillow(path: Path) -> bool:
    """Tell whether FFmpeg would give a wrong picture, or a part of it, with no error."""
    kind = image_format(path)
    try:
        if kind == "TIFF":
            with _open_image(path) as image:
                tags = image.getexif()
                return tags.get(_TIFF_COMPRESSION) in _TIFF_JPEG or tags.get(_TIFF_COLOUR_MODEL) == _TIFF_YCBCR
        if kind in ("AVIF", "HEIC"):
            # Tiles, transparency and an animation each come as further streams, and a crop ("clap") is not applied.
            with open_media(path) as container:
                return len(container.streams.video) > 1 or b"clap" in _header(path)
    except (ValueError, av.FFmpegError):
        pass  # Reading it will tell what is wrong.
    return False


def pillow_frames(path: Path) -> Iterator[av.VideoFrame]:
    """Yield an image's upright frames, each with its `duration` in milliseconds."""
    with _open_image(path) as image:
        # The further pictures of a TIFF or an MPO are pages, previews or another eye's view.
        animated = image.format in ("AVIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
        for picture in islice(ImageSequence.Iterator(image), None if animated else 1):
            frame = av.VideoFrame.from_ndarray(np.asarray(_to_rgba(path, picture)), format="rgba")
            frame.duration = (round(picture.info.get("duration", 0)) or _UNTIMED_FRAME_MS) if animated else _STILL_MS
            yield frame


def _to_rgba(path: Path, picture: Image.Image) -> Image.Image:
    picture.load()
    picture = ImageOps.exif_transpose(picture) or picture
    if picture.mode in ("I", "F"):
        raise ValueError(f"{path} has signed or 32-bit samples, with no agreed white. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I;16"):  # Pillow would clip these to 255.
        picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    return picture.convert("RGBA")


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image. Pillow's errors, here or in the block, become one that names the file."""
    kind = image_format(path)
    if kind == "HEIC":
        raise ValueError(f"{path} is a HEIC image, which is not supported. Convert it to JPEG or PNG.")
    Image.init()
    if kind not in Image.OPEN:
        raise ValueError(f"{path} needs a Pillow that reads {kind}. Install Pillow 11.3 or later.")
    try:
        with Image.open(path, formats=[kind]) as image:
            check_size(path, image.height, image.width)
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is past the limit of 8192x8192 pixels.") from error
    except (OSError, EOFError, SyntaxError, RuntimeError, ValueError) as error:
        if str(error).startswith(str(path)):  # It is one of ours.
            raise
        if "truncated" in str(error).lower():
            raise ValueError(f"{path} is cut off: it ends in the middle of the image.") from error
        raise ValueError(f"{path} is cut off, damaged, or a kind of {kind} that is not supported.") from error


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)
