"""Encoding any number of time spans of a video, in one pass over the file."""

import math
import mmap
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.flowaudio.parts.frames import Frames
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.flowaudio.parts.interfaces import VideoEncoder
from treadle.videotokenizer.video import Video


def video_features(
    video: Video | Frames, parts: FrozenParts, spans: Sequence[tuple[float, float]], *, batch_size: int = 16
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the clip and the sync tokens of each (start_s, duration_s). Spans are sorted by start, and may overlap."""

    def encode(frames: list[Tensor]) -> tuple[Tensor, Tensor]:
        return parts.clip.encode(frames[0], batch_size=batch_size), parts.sync.encode(frames[1], batch_size=batch_size)

    # With `map`, because a loop's variable would keep one span's frames alive while the next is read.
    return map(encode, span_frames(video, (parts.clip, parts.sync), spans))


def span_frames(
    video: Video | Frames, encoders: Sequence[VideoEncoder], spans: Sequence[tuple[float, float]]
) -> Iterator[list[Tensor]]:
    """Yield, for each span, the uint8 (frames, 3, size, size) that each encoder reads.

    Frame `k` is the first one stamped at or after `start_s + k / rate`; past the end, the last frame is held.
    Only the frames of unfinished spans are in memory, and only at the encoders' sizes.
    """
    formats = [encoder.frame_format for encoder in encoders]
    counts = [[encoder.frame_count(duration_s) for encoder in encoders] for _, duration_s in spans]
    views, places = [], []  # For each encoder: the times and size of its frames, and each frame's (span, k).
    for view, form in enumerate(formats):
        wanted = sorted(
            (start_s + k / form.rate, span, k)
            for span, (start_s, _) in enumerate(spans)
            for k in range(counts[span][view])
        )
        size = video.scaled(form.size) if form.crop else (form.size, form.size)
        views.append((np.array([time_s for time_s, _, _ in wanted]), size))
        places.append(iter(np.array([place for _, *place in wanted])))
        del wanted

    frames: dict[int, list[Tensor]] = {}
    missing, current = [sum(count) for count in counts], 0
    for view, picture in video.sample_at(views):
        span, k = next(places[view]).tolist()
        if span not in frames:
            shapes = [(count, 3, form.size, form.size) for count, form in zip(counts[span], formats, strict=True)]
            frames[span] = [_mapped_tensor(shape) for shape in shapes]
        side = formats[view].size
        top, left = (round((length - side) / 2) for length in picture.shape[:2])
        frames[span][view].numpy()[k] = picture[top : top + side, left : left + side].transpose(2, 0, 1)
        missing[span] -= 1
        while current < len(spans) and not missing[current]:
            yield frames.pop(current)
            current += 1


def _mapped_tensor(shape: tuple[int, ...]) -> Tensor:
    """Return a uint8 tensor whose memory goes back to the system as soon as it is freed.

    The C allocator keeps freed blocks of a window's size, and cuts them up, so a long video would pile up several.
    """
    pages = mmap.mmap(-1, math.prod(shape), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8).view(shape)
