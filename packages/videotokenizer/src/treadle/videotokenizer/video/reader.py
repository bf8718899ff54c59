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
    """A video, still or folder of frames, as `probe` found it. It holds no open file, so it can go to other processes.

    Sizes are (height, width) after rotation. Frames come upright, in 8-bit RGB, with transparency blended over black.
    A `size` argument resizes them (antialiased bicubic) in the same pass as the colour conversion.
    """

    path: Path
    height: int
    width: int
    rate: Fraction
    """Frames a second; the mean, if it varies."""
    pixel_aspect: Fraction
    """A pixel's width over its height. Frames keep their stored pixels unless a `size` is given: see `scaled`."""
    has_sound: bool
    _timeline: Timeline = field(repr=False)
    _orientation: Orientation = field(default=UPRIGHT, repr=False)
    _names: tuple[str, ...] = field(default=(), repr=False)
    _seek_works: bool | None = field(default=None, repr=False, compare=False)
    _by_pillow: bool = field(default=False, repr=False)

    @property
    def frames(self) -> int:
        """How many frames there are; 1 for a still."""
        return len(self._timeline.stamps)

    @property
    def start_s(self) -> float:
        """When the first frame is shown, on the clock that the file's sound uses too."""
        return float(self._timeline.stamps[0] * self._timeline.tick)

    @property
    def duration_s(self) -> float:
        """The time from the start of the first frame to the end of the last."""
        return float((self._timeline.end - self._timeline.stamps[0]) * self._timeline.tick)

    @property
    def times_s(self) -> NDArray[np.float64]:
        """When each frame is shown, counted from the first."""
        stamps = np.asarray(self._timeline.stamps, dtype=np.float64)
        return (stamps - float(stamps[0])) * float(self._timeline.tick)

    def scaled(self, short_side: int) -> Size:
        """Return the size with square pixels, the picture's true shape, and this short side."""
        if not 1 <= short_side < math.inf:
            raise ValueError(f"The short side must be at least 1 pixel, not {short_side}.")
        width = self.width * self.pixel_aspect
        factor = Fraction(short_side) / min(Fraction(self.height), width)
        return round(self.height * factor), round(width * factor)

    def chunks(self, frames: int, *, size: Size | None = None) -> Iterator[Pixels]:
        """Yield every frame once, in order, as (frames, height, width, 3) arrays; the last may be shorter."""
        if frames < 1:
            raise ValueError(f"A chunk needs at least one frame, not {frames}.")
        convert = self._converter(size)
        pictures = (convert(frame, orientation) for frame, orientation in self._decode())
        while chunk := list(islice(pictures, frames)):
            yield np.stack(chunk)

    def clip(self, start: int = 0, frames: int | None = None, *, size: Size | None = None) -> Pixels:
        """Return `frames` frames from index `start` (by default, all), as one (frames, height, width, 3) array.

        It seeks where that gives the same frames as decoding from the start, and decodes from the start otherwise.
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
        """Pick frames by time for several `(rate, size)` views, in one pass that stops when all have their frames.

        Yields `(index of the view, (height, width, 3) picture)` in time order. Picture `k` of a view is the first frame
        stamped at or after `k / rate`, or the last frame if there is none. A view gets every `k` for which `k / rate`
        is less than `duration_s`, which defaults to the video's own; past the end, the last frame is held.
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
        """Pick frames as `sample` does, for `(times, size)` views. Times are in seconds from the first frame."""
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
        """Return what `probe` and the seek check found, as JSON values, so that an index can keep it.

        The check decodes up to the second keyframe. Without `check_seeking`, it waits for the first seek.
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
        """Rebuild a video from what `to_record` gave, for a file that has not changed since."""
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
