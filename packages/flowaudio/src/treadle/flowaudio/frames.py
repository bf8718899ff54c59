"""From a video file to the encoders' tokens, for any number of spans, in one pass over the file."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.flowaudio.parts.base import FrameFormat, VideoEncoder
from treadle.videotokenizer.video import Video, probe


class VideoFeatures(NamedTuple):
    """One span's (tokens, dim) features."""

    clip: Tensor
    sync: Tensor


def video_features(
    video: Video | str | os.PathLike[str],
    clip: VideoEncoder,
    sync: VideoEncoder,
    spans: Sequence[tuple[float, float]],
    *,
    batch_size: int = 16,
) -> Iterator[VideoFeatures]:
    """Encode each (start_s, duration_s) in turn. Spans are sorted by start, and may overlap."""
    for clip_frames, sync_frames in span_frames(video, (clip, sync), spans):
        yield VideoFeatures(
            clip.encode(clip_frames, batch_size=batch_size), sync.encode(sync_frames, batch_size=batch_size)
        )


def span_frames(
    video: Video | str | os.PathLike[str], encoders: Sequence[VideoEncoder], spans: Sequence[tuple[float, float]]
) -> Iterator[list[Tensor]]:
    """For each span, each encoder's uint8 (frames, 3, size, size).

    Frame `k` is the first one stamped at or after `start_s + k / rate`; past the end, the last frame is held.
    Only the frames of unfinished spans are in memory, and only at the encoders' sizes.
    """
    video = video if isinstance(video, Video) else probe(video)
    formats = [encoder.frame_format for encoder in encoders]
    counts = [[encoder.frame_count(duration_s) for encoder in encoders] for _, duration_s in spans]
    views, owners = [], []
    for view, form in enumerate(formats):
        wanted = sorted(
            (start_s + k / form.rate, span)
            for span, (start_s, _) in enumerate(spans)
            for k in range(counts[span][view])
        )
        size = video.scaled(form.size) if form.crop else (form.size, form.size)
        views.append(([time_s for time_s, _ in wanted], size))
        owners.append(iter([span for _, span in wanted]))

    collected: list[list[list[Tensor]]] = [[[] for _ in encoders] for _ in spans]
    waiting = deque(range(len(spans)))
    for view, picture in video.sample_at(views):
        collected[next(owners[view])][view].append(_centre(picture, formats[view]))
        while waiting and list(map(len, collected[waiting[0]])) == counts[waiting[0]]:
            done = collected[waiting.popleft()]
            stacks = [torch.stack(frames) for frames in done]
            done.clear()
            yield stacks


def _centre(picture: NDArray[np.uint8], form: FrameFormat) -> Tensor:
    top, left = (round((length - form.size) / 2) for length in picture.shape[:2])
    return torch.from_numpy(picture[top : top + form.size, left : left + form.size].transpose(2, 0, 1).copy())
