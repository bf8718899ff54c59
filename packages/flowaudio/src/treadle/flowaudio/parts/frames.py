"""Frames that are in memory, read as those of a video file are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from torch import Tensor

from treadle.videotokenizer.video import to_frames

Pixels = NDArray[np.uint8]
_RESIZE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT  # As for files.
_SHAPES = "uint8 (frames, height, width, 3), or floats in [-1, 1] shaped (3, frames, height, width)"


@dataclass(frozen=True)
class Frames:
    """Evenly spaced uint8 RGB frames, (frames, height, width, 3). It has what generating needs of a `Video`."""

    pixels: Pixels
    rate: float
    path = "The video"  # What messages call it.

    @classmethod
    def from_array(cls, array: Tensor | NDArray[Any], frame_rate: float | None) -> "Frames":
        """Take uint8 frames, or floats as a `Tokenizer` decodes them, with or without a batch axis of one."""
        if frame_rate is None or not 0 < frame_rate < math.inf:
            raise ValueError(f"Frames need a frame_rate above 0, in frames a second, not {frame_rate}.")
        if not isinstance(array, Tensor):
            array = torch.from_numpy(np.array(array))
        clip = array[0] if array.ndim == 5 and len(array) == 1 else array
        is_frames = clip.ndim == 4 and clip.numel() > 0
        if is_frames and clip.dtype == torch.uint8 and clip.shape[3] == 3:
            return cls(clip.cpu().numpy(), float(frame_rate))
        if not (is_frames and clip.is_floating_point() and len(clip) == 3 and clip.shape[3] != 3):
            raise ValueError(f"The frames of one video must be {_SHAPES}, not {array.dtype} {tuple(array.shape)}.")
        # A decoder overshoots in places, but not on the whole.
        if not (typical := float(clip.detach().abs().mean())) <= 1.5:
            raise ValueError(f"Frames of floats must lie in [-1, 1], but their mean size is {typical:.3g}.")
        return cls(to_frames(clip), float(frame_rate))

    @property
    def frames(self) -> int:
        return len(self.pixels)

    @property
    def duration_s(self) -> float:
        return self.frames / self.rate

    def scaled(self, short_side: int) -> tuple[int, int]:
        height, width = self.pixels.shape[1:3]
        return round(height * short_side / min(height, width)), round(width * short_side / min(height, width))

    def sample_at(self, views: Sequence[tuple[NDArray[np.float64], tuple[int, int]]]) -> Iterator[tuple[int, Pixels]]:
        """Yield what `Video.sample_at` would for a lossless file of these frames."""
        scalers = [VideoReformatter() for _ in views]
        for time_s, view in sorted((time_s, view) for view, (times_s, _) in enumerate(views) for time_s in times_s):
            # A frame that is a millisecond early counts as on time.
            index = min(max(0, math.ceil((time_s - 1e-3) * self.rate)), self.frames - 1)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(self.pixels[index]), "rgb24")
            height, width = views[view][1]
            resized = scalers[view].reformat(frame, width, height, interpolation=_RESIZE, threads=1)
            yield view, np.asarray(resized.to_ndarray(), np.uint8)
