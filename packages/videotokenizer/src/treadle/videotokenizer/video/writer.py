import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self, cast

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from treadle.checkpointing import atomic_output
from treadle.videotokenizer.video.decoding import Pixels
from treadle.videotokenizer.video.opening import check_size
from treadle.videotokenizer.video.reader import Video, check_rate
from treadle.videotokenizer.video.sound import Interleaver, Packets, kept_track

_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
# Each suffix of a still has a codec, a pixel format and options.
_JPEG = ("mjpeg", "yuvj444p", {"qmin": "2", "qmax": "2"})
_STILLS = {
    ".png": ("png", "rgb24", {}),
    ".bmp": ("bmp", "bgr24", {}),
    ".tif": ("tiff", "rgb24", {}),
    ".tiff": ("tiff", "rgb24", {}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
}
# A short look-ahead keeps the encoder's memory the same for a short clip and a long one.
_H264 = {"crf": "16", "preset": "veryfast", "rc-lookahead": "4"}
_VP9 = {"crf": "20", "b": "0", "cpu-used": "4", "lag-in-frames": "4"}
_VARIABLE_RATE_TICK = Fraction(1, 90_000)
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


def video_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot write a video as {path.name}. End its name with {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


@contextmanager
def open_output(path: Path, format_name: str) -> Iterator[OutputContainer]:
    """Open an output file that appears whole or not at all."""
    options = {"movflags": "+faststart"} if format_name in ("mp4", "mov") else {}
    with atomic_output(path) as temporary:
        output = av.open(str(temporary.absolute()), "w", format=format_name, container_options=options)
        try:
            yield output
            output.close()
        except av.FFmpegError as error:
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        finally:
            with suppress(av.FFmpegError):  # After a failure, the first error is the one to report.
                output.close()


class VideoWriter:
    """A context manager that encodes frames to a video, an image or a folder of frames.

    The output appears when the `with` block ends without an error, and never partly written. Any size is kept exactly.
    Odd sizes are stored as 4:4:4, which some hardware players refuse.

    Args:
        path: The output, whose suffix picks the format. `.mp4`, `.m4v`, `.mov` and `.mkv` get H.264, and `.webm` gets
            VP9. `.png`, `.jpg`, `.bmp` and `.tif` hold one frame. A name without a suffix becomes a folder of numbered
            PNG frames.
        rate: The frames per second, from 0.001 to 1,000,000.
        times_s: For a variable frame rate, the time of each frame in seconds, such as `Video.times_s`. Frames past its
            end follow at `rate`.
        pixel_aspect: A pixel's width divided by its height. `.webm` cannot store it, so there the width is rescaled.
        sound_from: A video whose sound is copied to the output, in step with the frames. It may have no sound.
        lossless: Store the exact RGB values, with the FFV1 codec. It needs a `.mkv` file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rate: float | Fraction = 25,
        times_s: Sequence[float] | NDArray[np.float64] | None = None,
        pixel_aspect: float | Fraction = 1,
        sound_from: Video | None = None,
        lossless: bool = False,
    ) -> None:
        self._path = Path(path)
        self._still = _STILLS.get(self._path.suffix.lower())
        self._format = "image2pipe" if self._still or not self._path.suffix else video_format(self._path)
        if lossless and self._path.suffix.lower() not in (".mkv", ""):
            raise ValueError(f"Lossless video needs a .mkv file, not {self._path.name}.")
        check_rate(rate)
        if not 0.001 <= pixel_aspect <= 1000:
            raise ValueError(f"pixel_aspect must be from 0.001 to 1000, not {pixel_aspect}.")
        self._rate = rate if isinstance(rate, Fraction) else Fraction(rate).limit_denominator(1001)
        self._times_s = np.asarray([] if times_s is None else times_s, dtype=np.float64)
        if self._times_s.ndim != 1 or not np.isfinite(self._times_s).all():
            raise ValueError("times_s must be a list of finite times.")
        if np.allclose(self._times_s, np.arange(len(self._times_s)) / float(self._rate), rtol=0, atol=2e-3):
            self._times_s = self._times_s[:0]
        self._tick = _VARIABLE_RATE_TICK if len(self._times_s) else 1 / self._rate
        self._pixel_aspect = Fraction(pixel_aspect).limit_denominator(10_000)
        if lossless and self._pixel_aspect != 1:
            warnings.warn(f"Lossless video cannot note the pixels' shape: {path} plays with square ones.", stacklevel=2)
        self._sound_from = sound_from if sound_from and sound_from.has_sound and not self._still else None
        self._lossless = lossless
        self._scaler = VideoReformatter()
        self._stack = ExitStack()
        self._output: OutputContainer | None = None
        self._folder: Path | None = None
        self._stream: VideoStream | None = None
        self._sound: Interleaver | None = None
        self._size = (0, 0)
        self._written = 0
        self._last_stamp = -1

    def __enter__(self) -> Self:
        """Open a temporary output, which becomes `path` when the block ends."""
        if self._path.suffix:
            self._output = self._stack.enter_context(open_output(self._path, self._format))
        else:
            self._folder = self._stack.enter_context(atomic_output(self._path))
            self._folder.mkdir()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        if error is not None:
            self._stack.__exit__(kind, error, trace)
            return
        with self._stack:
            if not self._written:
                raise ValueError(f"There are no frames to write to {self._path}.")
            if self._stream:
                self._encode(self._stream, None)
            if self._sound:
                self._sound.advance(float("inf"))

    def write(self, frames: Pixels) -> None:
        """Append uint8 RGB frames with the shape (frames, height, width, 3). The first call sets the size."""
        if frames.ndim != 4 or frames.shape[3] != 3 or frames.dtype != np.uint8 or 0 in frames.shape[1:]:
            raise ValueError(f"Frames must be uint8 (frames, height, width, 3), not {frames.dtype} {frames.shape}.")
        if self._still and self._written + len(frames) > 1:
            raise ValueError(f"{self._path.name} can hold one frame only. Write a .mp4 file.")
        if self._folder:
            for pixels in frames:
                with VideoWriter(self._folder / f"{self._written:06d}.png") as still:
                    still.write(pixels[None])
                self._written += 1
            return
        height, width = frames.shape[1:3]
        if self._stream is None:
            self._stream, self._size = self._start(height, width), (height, width)
        if (height, width) != self._size:
            raise ValueError(f"{self._path} has frames of {self._size[1]}x{self._size[0]}, not {width}x{height}.")
        stream = self._stream
        for pixels in frames:
            frame = self._convert(stream, pixels)
            self._last_stamp = max(self._last_stamp + 1, round(self._time_s(self._written) / self._tick))
            frame.pts, frame.time_base = self._last_stamp, self._tick
            self._written += 1
            self._encode(stream, frame)

    def _start(self, height: int, width: int) -> VideoStream:
        if self._output is None:
            raise RuntimeError("Use VideoWriter in a `with` block.")
        check_size(self._path, height, width)
        aspect = self._pixel_aspect
        if self._format == "webm":
            width, aspect = max(1, round(width * aspect)), Fraction(1)
            check_size(self._path, height, width)
        subsampled = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        lossy = ("libvpx-vp9", subsampled, _VP9) if self._format == "webm" else ("libx264", subsampled, _H264)
        codec, pixel_format, options = self._still or (("ffv1", "bgr0", {}) if self._lossless else lossy)
        stream = cast(VideoStream, self._output.add_stream(codec, rate=self._rate, options=dict(options)))
        stream.height, stream.width, stream.pix_fmt = height, width, pixel_format
        context = stream.codec_context
        context.time_base = stream.time_base = self._tick
        context.sample_aspect_ratio = aspect
        if len(self._times_s):
            context.max_b_frames = 0  # MP4 takes a track's length from decoding times, which reordering would skew.
        if pixel_format == subsampled:
            context.colorspace, context.color_range = Colorspace.ITU709, ColorRange.MPEG
            context.color_primaries, context.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self._sound = Interleaver(self._output, self._sound_track(self._output))
        return stream

    def _sound_track(self, output: OutputContainer) -> Packets:
        if self._sound_from is None:
            return iter(())
        return kept_track(output, self._sound_from.path, self._sound_from.start_s)

    def _convert(self, stream: VideoStream, pixels: Pixels) -> av.VideoFrame:
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
        if self._still or self._lossless:
            return frame
        # Tagging the stream as BT.709 does not convert its pixels.
        return self._scaler.reformat(
            frame,
            width=stream.width,
            format=stream.pix_fmt,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=_EXACT,
        )

    def _time_s(self, index: int) -> float:
        known = min(index, len(self._times_s) - 1)
        return float(index / self._rate if known < 0 else self._times_s[known] + float((index - known) / self._rate))

    def _encode(self, stream: VideoStream, frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            if len(self._times_s):  # A file stores only the last frame's duration, which sets its mean rate.
                rest_s = float(len(self._times_s) / self._rate) - self._times_s[-1]
                packet.duration = round((rest_s if rest_s > 0 else 1 / self._rate) / packet.time_base)
            if self._sound:
                self._sound.advance(float((packet.pts or 0) * packet.time_base))
            cast(OutputContainer, stream.container).mux(packet)
