"""Decoding clips in threads, ahead of the encoder. FFmpeg and NumPy do their work without Python's lock."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from treadle.videotokenizer.input_files import printable
from treadle.videotokenizer.sets.cutting import Cutting
from treadle.videotokenizer.sets.plan import Clip
from treadle.videotokenizer.video.decoding import Pixels
from treadle.videotokenizer.video.reader import FrameCursor


class DecodedBatch(NamedTuple):
    """The clips of a batch that could be read, and by its file's digest why any other could not."""

    clips: list[Clip]
    starts_s: list[float]
    pixels: Pixels  # (clips, frames, height, width, 3)
    failures: dict[str, str]


def decode_ahead(batches: Iterable[list[Clip]], cutting: Cutting, workers: int) -> Generator[DecodedBatch, None, None]:
    """Yield the batches in order. Each worker has one in hand, and no more are held."""
    reader, pool = _Reader(cutting), ThreadPoolExecutor(workers, "decode")
    coming: deque[Future[DecodedBatch]] = deque()
    try:
        for batch in batches:
            coming.append(pool.submit(reader.read, batch))
            if len(coming) > workers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Reader(threading.local):
    """Each thread has its own cursor, in the file that it read last."""

    def __init__(self, cutting: Cutting) -> None:
        self._cutting = cutting
        self._cursor: FrameCursor | None = None

    def read(self, batch: list[Clip]) -> DecodedBatch:
        cut = batch[0].source.cut
        pixels = np.empty((len(batch), cut.frames, *cut.size, 3), np.uint8)
        clips: list[Clip] = []
        starts_s, failures = [], {}
        for clip in batch:
            try:
                starts_s.append(self._fill(pixels[len(clips)], clip))
                clips.append(clip)
            except (ValueError, OSError) as error:
                failures[clip.source.digest] = printable(error)
        return DecodedBatch(clips, starts_s, pixels[: len(clips)], failures)

    def _fill(self, pixels: Pixels, clip: Clip) -> float:
        """Put the centre of each of a clip's frames into `pixels`, and return when the clip starts."""
        video, cut = clip.source.video, clip.source.cut
        if self._cursor is None or self._cursor.video is not video:
            self._cursor = FrameCursor(video, cut.resized)
        start_s, indices = self._cutting.clip(video, clip.number)
        (height, width), top, left = cut.size, (cut.resized[0] - cut.size[0]) // 2, (cut.resized[1] - cut.size[1]) // 2
        for frame, picture in zip(pixels, self._cursor.read(indices), strict=True):
            frame[...] = picture[top : top + height, left : left + width]
        return start_s
