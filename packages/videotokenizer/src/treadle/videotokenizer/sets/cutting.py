"""How a file becomes clips. Importing this does not import torch."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from treadle.videotokenizer.video import Video
from treadle.videotokenizer.video.decoding import Size
from treadle.videotokenizer.video.reader import frames_at

MAX_CLIP_PIXELS = 2**28  # A clip is read whole: 121 frames of 1920×1080 fit.


class FileCut(NamedTuple):
    """What a `Cutting` makes of one file."""

    resized: Size  # The picture before cropping.
    size: Size  # Of a clip.
    frames: int  # Of a clip.
    clips: int
    dropped: bool  # Whether a last clip began, and was too short.
    enlarged: bool  # Whether the picture had to grow beyond what was asked, to cover the crop.

    @property
    def pixels(self) -> int:
        return self.frames * math.prod(self.size)


@dataclass(frozen=True)
class Cutting:
    """The options of `videotokenizer encode` that shape a set's clips. None leaves that aspect as each file has it."""

    short_side: int | None = None
    crop: Size | None = None
    fps: float | None = None
    clip_frames: int | None = None
    stride: int | None = None  # Frames from one clip's start to the next one's.

    def cut(self, video: Video) -> FileCut:
        """Return the size and the number of a file's clips."""
        resized = video.scaled(
            self.short_side or max(1, round(min(Fraction(video.height), video.width * video.pixel_aspect)))
        )
        size = self.crop or resized
        growth = max(Fraction(wanted, max(1, side)) for wanted, side in zip(size, resized, strict=True))
        if growth > 1:
            resized = math.ceil(resized[0] * growth), math.ceil(resized[1] * growth)
        length = self._length(video)
        frames = self.clip_frames or length
        stride = self.stride or frames
        clips = max(0, (length - frames) // stride + 1)
        covered = (clips - 1) * stride + frames if clips else 0
        result = FileCut(resized, size, frames, clips, length > max(covered, clips * stride), growth > 1)
        if clips and frames * math.prod(resized) > MAX_CLIP_PIXELS:
            raise ValueError(
                f"{video.path} gives clips of {frames} frames of {resized[1]}x{resized[0]}, past the limit of "
                f"{MAX_CLIP_PIXELS:,} pixels. Pass a lower --clip-frames or --short-side."
            )
        return result

    def clip(self, video: Video, number: int) -> tuple[float, list[int]]:
        """Return when a file's clip starts, in seconds from its first frame, and the index of each of its frames."""
        frames = self.clip_frames or self._length(video)
        steps = number * (self.stride or frames) + np.arange(frames)
        if self.fps is None:
            return float(video.times_s[steps[0]]), steps.tolist()
        return float(steps[0] / self.fps), frames_at(video, steps / self.fps).tolist()

    def _length(self, video: Video) -> int:
        """Return how many frames a file has after resampling. A still stays a still."""
        if self.fps is None or video.frames == 1:
            return video.frames
        return max(1, math.ceil(round(video.duration_s * self.fps, 6)))
