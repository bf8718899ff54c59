import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.videotokenizer.video.decoding import UPRIGHT, Orientation, Pixels, RGBConverter, Size, upright_size
from treadle.videotokenizer.video.images import pillow_frames
from treadle.videotokenizer.video.playing import play, read_still
from treadle.videotokenizer.video.seeking import Timeline, frames_after_seek

_SEEK_CHECK_FRAMES = 4
_WORTH_A_SEEK = 32  # Frames. Fewer are decoded sooner than a file is opened again.
_MAX_SAMPLES = 10**8  # Pictures in a view: a month of them at 30 a second.
_STAMP_ROUNDING_S = 1e-3  # Matroska rounds stamps to this, so a frame that is this early still counts as on time.


def check_rate(rate: float | Fraction) -> None:
    if not 0.001 <= rate <= 1_000_000:
        raise ValueError(f"The frame rate must be positive, from 0.001 to 1,000,000 a second, not {rate}.")


@dataclass
class Video:
    """A video, an image or a folder of frames that you can read frames from. Get one from `probe`.

    Frames are uint8 RGB NumPy arrays. They are rotated upright, and transparency is blended over black. A `size`
    argument is (height, width), and resizes the frames with an antialiased bicubic filter. A `Video` holds no open
    file, so you can send it to other processes.
    """

    path: Path
    """The file, or the folder of frames."""
    height: int
    """The height of a frame in pixels, after rotation."""
    width: int
    """The width of a frame in pixels, after rotation."""
    rate: Fraction
    """The frames per second. For a variable frame rate, it is the mean."""
    pixel_aspect: Fraction
    """A pixel's width divided by its height. To get square pixels, read with `size=video.scaled(...)`."""
    has_sound: bool
    """Whether the file has a sound track."""
    _timeline: Timeline = field(repr=False)
    _orientation: Orientation = field(default=UPRIGHT, repr=False)
    _names: tuple[str, ...] = field(default=(), repr=False)
    _seek_works: bool | None = field(default=None, repr=False, compare=False)
    _by_pillow: bool = field(default=False, repr=False)

    @property
    def frames(self) -> int:
        """The number of frames. An image has 1."""
        return len(self._timeline.stamps)

    @property
    def start_s(self) -> float:
        """The time stamp of the first frame in seconds, on the clock that the file's sound also uses."""
        return float(self._timeline.stamps[0] * self._timeline.tick)

    @property
    def duration_s(self) -> float:
        """The seconds from the start of the first frame to the end of the last."""
        return float((self._timeline.end - self._timeline.stamps[0]) * self._timeline.tick)

    @property
    def times_s(self) -> NDArray[np.float64]:
        """The time of each frame in seconds, counted from the first frame."""
        stamps = np.asarray(self._timeline.stamps, dtype=np.float64)
        return (stamps - float(stamps[0])) * float(self._timeline.tick)

    def scaled(self, short_side: int) -> Size:
        """Return the (height, width) that has this short side, square pixels and the picture's aspect ratio."""
        if not 1 <= short_side < math.inf:
            raise ValueError(f"The short side must be at least 1 pixel, not {short_side}.")
        width = self.width * self.pixel_aspect
        factor = Fraction(short_side) / min(Fraction(self.height), width)
        return round(self.height * factor), round(width * factor)

    def chunks(self, frames: int, *, size: Size | None = None) -> Iterator[Pixels]:
        """Yield every frame once, in order, as (frames, height, width, 3) arrays.

        Args:
            frames: The number of frames in each chunk. The last chunk may be shorter.
            size: The (height, width) to resize to.
        """
        if frames < 1:
            raise ValueError(f"A chunk needs at least one frame, not {frames}.")
        convert = self._converter(size)
        pictures = (convert(frame, orientation) for frame, orientation in self._decode())
        while chunk := list(islice(pictures, frames)):
            yield np.stack(chunk)

    def clip(self, start: int = 0, frames: int | None = None, *, size: Size | None = None) -> Pixels:
        """Return consecutive frames as one (frames, height, width, 3) array.

        The reader seeks if that gives the same frames as decoding from the start, and otherwise decodes from the start.

        Args:
            start: The index of the first frame.
            frames: The number of frames. By default, all frames from `start` on.
            size: The (height, width) to resize to.

        Raises:
            ValueError: If the video does not have these frames.
        """
        stop = self.frames if frames is None else start + frames
        if not 0 <= start < stop <= self.frames:
            raise ValueError(f"{self.path} has {self.frames} frames; {start} to {stop} were asked for.")
        convert = self._converter(size)
        if self._timeline.keyframe_before(start) and self._can_seek():
            with suppress(ValueError):
                found = frames_after_seek(self.path, self._timeline, start, stop)
                return np.stack([convert(frame, self._orientation) for frame in found])
        return np.stack([convert(*decoded) for decoded in islice(self._decode(start), stop - start)])

    def sample(
        self, views: Sequence[tuple[float | Fraction, Size]], *, duration_s: float | None = None
    ) -> Iterator[tuple[int, Pixels]]:
        """Read frames at several frame rates and sizes, decoding the file only once.

        Picture `k` of a view is the first frame at or after `k / rate` seconds. Past the end of the video, the last
        frame is repeated.

        Args:
            views: A `(rate, (height, width))` pair for each sequence of pictures that you want.
            duration_s: How many seconds to read. By default, the whole video.

        Returns:
            An iterator of `(index of the view, picture)` in time order. A picture is (height, width, 3).
        """
        duration_s = self.duration_s if duration_s is None else duration_s
        if not 0 <= duration_s < math.inf:
            raise ValueError(f"duration_s must be finite and not negative, but is {duration_s}.")
        for rate, _ in views:
            if not (rate >= 1e-5 and rate * duration_s <= _MAX_SAMPLES):
                raise ValueError(
                    f"Frames must be sampled at a positive rate that gives at most {_MAX_SAMPLES:,} pictures, "
                    f"not at {rate} a second for {duration_s:g} s of {self.path}."
                )
        rates = [Fraction(rate).limit_denominator(100_000) for rate, _ in views]
        length_s = Fraction(duration_s).limit_denominator(1_000_000)
        times_s = [np.arange(math.ceil(length_s * rate)) / float(rate) for rate in rates]
        return self.sample_at([(times, size) for times, (_, size) in zip(times_s, views, strict=True)])

    def sample_at(self, views: Sequence[tuple[ArrayLike, Size]]) -> Iterator[tuple[int, Pixels]]:
        """Read frames at given times. The frames are picked and yielded as in `sample`.

        Args:
            views: A `(times, (height, width))` pair for each sequence of pictures. The times are in seconds from the
                first frame, in rising order.
        """
        wanted = [np.asarray(times, dtype=np.float64) for times, _ in views]
        if any(times.ndim != 1 or np.isnan(times).any() or not (np.diff(times) >= 0).all() for times in wanted):
            raise ValueError("Each view needs a list of times in rising order.")
        converters = [self._converter(size) for _, size in views]
        given = [0] * len(views)
        for time_s, frame, orientation in self._timed_frames():
            for view, times in enumerate(wanted):
                due = int(times.searchsorted(time_s + _STAMP_ROUNDING_S, side="right"))
                if due > given[view]:
                    picture = converters[view](frame, orientation)
                    yield from ((view, picture) for _ in range(due - given[view]))
                    given[view] = due
            if given == [len(times) for times in wanted]:
                return

    def to_record(self, *, check_seeking: bool = True) -> dict[str, Any]:
        """Return what `probe` found as JSON values, so that you can cache it and skip probing next time.

        Args:
            check_seeking: Test whether seeking works in this file, and record the answer. The test decodes up to the
                second keyframe. With False, it is left until the first seek.
        """
        line, stamps = self._timeline, self._timeline.stamps
        return {
            "size": [self.height, self.width],
            "fractions": [str(self.rate), str(self.pixel_aspect), str(line.tick)],
            "flags": [self.has_sound, line.labelled, self._can_seek() if check_seeking else self._seek_works],
            "stamps": {"range": [stamps.start, stamps.stop, stamps.step]} if isinstance(stamps, range) else [*stamps],
            "end": line.end,
            "keyframes": list(line.keyframes),
            "orientation": list(self._orientation),
            "names": list(self._names),
            "decoder": "pillow" if self._by_pillow else "ffmpeg",
        }

    @classmethod
    def from_record(cls, path: Path, record: dict[str, Any]) -> Self:
        """Rebuild a `Video` from the result of `to_record`. The file at `path` must not have changed since."""
        height, width = record["size"]
        rate, aspect, tick = map(Fraction, record["fractions"])
        has_sound, labelled, seek_works = record["flags"]
        stamps = range(*record["stamps"]["range"]) if isinstance(record["stamps"], dict) else tuple(record["stamps"])
        # A record from before there was a "decoder" has the stamps of joined recordings as stored, not made steady.
        labelled = labelled and "decoder" in record
        timeline = Timeline(tick, stamps, record["end"], tuple(record["keyframes"]), labelled)
        orientation, names = tuple(record["orientation"]), tuple(record["names"])
        by_pillow = record.get("decoder") == "pillow"
        return cls(path, height, width, rate, aspect, has_sound, timeline, orientation, names, seek_works, by_pillow)

    def _converter(self, size: Size | None) -> RGBConverter:
        return RGBConverter(self.path, *(size or (self.height, self.width)))

    def _decode(self, start: int = 0) -> Iterator[tuple[av.VideoFrame, Orientation]]:
        """Yield the frames from index `start` on, with no seeking."""
        if self._names:
            yield from (self._read_image(self.path / name) for name in self._names[start:])
        elif self._by_pillow:
            yield from ((frame, UPRIGHT) for frame in islice(pillow_frames(self.path), start, None))
        else:
            yield from ((frame, self._orientation) for frame in islice(play(self.path, self._timeline), start, None))

    def _decode_after_seek(self, start: int) -> Iterator[tuple[av.VideoFrame, Orientation]]:
        """Yield the frames from index `start` on. Where seeking fails, the rest is decoded from the file's start."""
        if self._timeline.keyframe_before(start) and self._can_seek():
            with suppress(ValueError):
                for frame in frames_after_seek(self.path, self._timeline, start, self.frames):
                    yield frame, self._orientation
                    start += 1
        yield from self._decode(start)

    def _read_image(self, path: Path) -> tuple[av.VideoFrame, Orientation]:
        frame, orientation = read_still(path)
        height, width = upright_size(frame, orientation)
        if (height, width) != (self.height, self.width):
            raise ValueError(f"{path} is {width}x{height}, but the folder's first frame is {self.width}x{self.height}.")
        return frame, orientation

    def _timed_frames(self) -> Iterator[tuple[float, av.VideoFrame, Orientation]]:
        """Yield each frame with its time from the first; then the last frame again, for all later times."""
        line = self._timeline
        decoded = None
        for stamp, decoded in zip(line.stamps, self._decode(), strict=False):
            yield float((stamp - line.stamps[0]) * line.tick), *decoded
        if decoded:
            yield math.inf, *decoded

    def _can_seek(self) -> bool:
        """Tell whether seeking gives the same pixels as decoding from the start. A bad seek may raise no error."""
        if self._seek_works is None:
            self._seek_works = False
            if key := next((index for index in self._timeline.keyframes if index), 0):
                stop = min(self.frames, key + _SEEK_CHECK_FRAMES)
                with suppress(ValueError):
                    sought = frames_after_seek(self.path, self._timeline, key, stop)
                    pairs = zip(sought, self._decode(key), strict=False)
                    convert = self._converter(None)
                    self._seek_works = all(np.array_equal(convert(a, turn), convert(b, turn)) for a, (b, turn) in pairs)
        return self._seek_works


def frames_at(video: Video, times_s: ArrayLike) -> NDArray[np.intp]:
    """Return the index of the frame that `Video.sample_at` gives for each time."""
    stamps, tick = np.asarray(video._timeline.stamps, dtype=np.float64), video._timeline.tick
    shown_s = (stamps - stamps[0]) * tick.numerator / tick.denominator  # Rounded as there, so that ties agree.
    return np.asarray(np.minimum((shown_s + _STAMP_ROUNDING_S).searchsorted(times_s), video.frames - 1))


class FrameCursor:
    """Reads one video's frames by index, and keeps its decoder open. Reading on costs no more than the frames between.

    That matters in a long file that cannot seek. Only one thread may use a cursor.
    """

    def __init__(self, video: Video, size: Size) -> None:
        self.video, self._convert = video, video._converter(size)
        self._decoded: Iterator[tuple[av.VideoFrame, Orientation]] | None = None
        self._next = 0  # The index of the frame that `_decoded` gives next.
        self._last_read: dict[int, Pixels] = {}  # The next clip may overlap these.

    def read(self, indices: Sequence[int]) -> list[Pixels]:
        """Return a (height, width, 3) picture for each index. Indices must not fall, and may repeat."""
        self._last_read = {index: self._last_read[index] for index in indices if index in self._last_read}
        for index in indices:
            if index not in self._last_read:
                self._last_read[index] = self._convert(*self._frame(index))
        return [self._last_read[index] for index in indices]

    def _frame(self, index: int) -> tuple[av.VideoFrame, Orientation]:
        video, decoded, self._decoded = self.video, self._decoded, None  # After an error it starts anew.
        far_ahead = video._timeline.keyframe_before(index) > self._next + _WORTH_A_SEEK and video._can_seek()
        if decoded is None or index < self._next or far_ahead or video._names:
            decoded, self._next = video._decode_after_seek(index), index
        if (found := next(islice(decoded, index - self._next, None), None)) is None:
            raise ValueError(f"{video.path} is damaged: its frame {index} cannot be decoded.")
        self._decoded, self._next = decoded, index + 1
        return found
