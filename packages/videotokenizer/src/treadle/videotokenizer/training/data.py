"""Training and validation samples.

A batch is a dict. `video` is (batch, 3, frames, height, width) in [-1, 1]. `valid`, with one channel, is 1 on real
pixels and 0 on padding. `loss_mask` is shaped alike, in [0, 1]. `name` lists each sample's file, and `error` says why
it could not be read, or is empty.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.trainloop import Mix
from treadle.videotokenizer.training.config import ClipConfig
from treadle.videotokenizer.training.index import Source
from treadle.videotokenizer.video import Video

Batch = dict[str, Any]

_SHORTEST_EPOCH = 4096  # A small set is repeated, so that it fills whole batches on any number of ranks.
_STILLS_PER_HELD_OUT = 10


class Span(NamedTuple):
    """Frames `start` to `stop` of a file."""

    source: Source
    start: int
    stop: int


class Sample(NamedTuple):
    """`pixels` is uint8 (frames, 3, height, width), and `mask`, if any, (frames, 1, height, width)."""

    name: str
    pixels: Tensor
    mask: Tensor | None = None
    error: str = ""


def split(sources: Sequence[Source], config: ClipConfig, frames: int) -> tuple[list[Span], list[Span]]:
    """Spans to train on, and spans kept out: the last frames of some videos, and one still in ten.

    A video too short to spare them is trained on whole. `frames` is the length of a training clip.
    """
    long = [each for each in sources if each.video.frames >= config.held_out_frames + max(frames, 2)]
    stills = [each for each in sources if each.video.frames == 1]
    chosen = _spread(long, config.held_out_files)
    chosen += _spread(stills, min(config.held_out_files, math.ceil((len(stills) - 1) / _STILLS_PER_HELD_OUT)))
    cuts = {each.name: max(0, each.video.frames - config.held_out_frames) for each in chosen}
    training = [Span(each, 0, cuts.get(each.name, each.video.frames)) for each in sources]
    return [span for span in training if span.stop], [Span(each, cuts[each.name], each.video.frames) for each in chosen]


def _spread(sources: Sequence[Source], count: int) -> list[Source]:
    count = min(count, len(sources))
    return [sources[index * len(sources) // count] for index in range(count)]


class Frames:
    """Reads spans at the working size. A set that fits in `cache_mb` is decoded once, and gives the same pixels."""

    def __init__(self, spans: Sequence[Span], short_side: int | None, cache_mb: float) -> None:
        self._short_side = short_side
        pixels = sum(
            math.prod(self.size(each.video)) * (each.video.frames + (each.mask.frames if each.mask else 0))
            for each, _, _ in spans
        )
        self._caching = 3 * pixels <= cache_mb * 2**20
        self._cache: dict[str, Tensor | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": {}}  # A spawned worker fills its own.

    def size(self, video: Video) -> tuple[int, int]:
        if self._short_side is None or min(video.height, video.width) <= self._short_side:
            return video.height, video.width
        return video.scaled(self._short_side)

    def read(self, span: Span) -> Sample:
        """The span's pixels and mask. A file that fails gives one frame that counts for nothing, and the reason."""
        source, start, stop = span
        size = self.size(source.video)
        try:
            pixels, mask = self._clip(source.video, start, stop, size), None
            if source.mask is not None:
                mask = self._clip(source.mask, *((0, 1) if source.mask.frames == 1 else (start, stop)), size)
                mask = mask.amax(1, keepdim=True).expand(stop - start, -1, -1, -1)
        except (ValueError, OSError) as error:
            return Sample(source.name, torch.zeros(1, 3, *size, dtype=torch.uint8), error=str(error))
        return Sample(source.name, pixels, mask)

    def _clip(self, video: Video, start: int, stop: int, size: tuple[int, int]) -> Tensor:
        key = f"{video.path} {size}"
        if self._caching and key not in self._cache:
            try:
                self._cache[key] = torch.from_numpy(video.clip(0, video.frames, size=size))
            except ValueError:  # Other parts of it may be sound, as they would be with no cache.
                self._cache[key] = None
        whole = self._cache.get(key)
        clip = torch.from_numpy(video.clip(start, stop - start, size=size)) if whole is None else whole[start:stop]
        return clip.permute(0, 3, 1, 2)


class Clips:
    """Every run of `length` frames in the spans, each resized, cropped, flipped and reversed at random.

    It draws from Python's generator, which the loader seeds for each sample.
    """

    def __init__(self, spans: Sequence[Span], frames: Frames, config: ClipConfig, length: int) -> None:
        self._spans, self._frames, self._config, self._length = spans, frames, config, length
        self._firsts = [0, *accumulate(span.stop - span.start - length + 1 for span in spans)]

    def __len__(self) -> int:
        return self._firsts[-1] * math.ceil(_SHORTEST_EPOCH / self._firsts[-1])

    def __getitem__(self, index: int) -> Sample:
        index %= self._firsts[-1]
        which = bisect_right(self._firsts, index) - 1
        start = self._spans[which].start + index - self._firsts[which]
        sample = self._frames.read(Span(self._spans[which].source, start, start + self._length))

        config, (height, width) = self._config, sample.pixels.shape[2:]
        side = config.crop
        if random.random() < config.resize_chance and min(height, width) > side:
            side = round(side * min(config.max_shrink, min(height, width) / side) ** random.random())
        top, left = (random.randint(0, max(0, extent - side)) for extent in (height, width))
        flips = [dim for dim, allowed in ((3, config.flip), (0, config.reverse)) if random.random() < 0.5 and allowed]

        def augment(clip: Tensor, mode: str) -> Tensor:
            clip = clip[:, :, top : top + side, left : left + side]
            if side != config.crop:
                clip = F.interpolate(clip, (config.crop, config.crop), mode=mode, antialias=True)
            return clip.flip(flips)

        mask = None if sample.mask is None else augment(sample.mask, "bilinear")
        return sample._replace(pixels=augment(sample.pixels, "bicubic"), mask=mask)


class Whole:
    """Each span as it is, for validation."""

    def __init__(self, spans: Sequence[Span], config: ClipConfig) -> None:
        self._spans, self._frames = spans, Frames(spans, config.short_side, cache_mb=0)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> Sample:
        return self._frames.read(self._spans[index])


def training_set(spans: Sequence[Span], reader: Frames, config: ClipConfig, frames: int) -> Clips | Mix:
    """Clips of the videos and crops of the stills."""
    videos = [span for span in spans if span.source.video.frames > 1]
    stills = [span for span in spans if span.source.video.frames == 1]
    sets = [Clips(group, reader, config, length) for group, length in ((videos, frames), (stills, 1)) if group]
    return sets[0] if len(sets) == 1 else Mix(sets, [1 - config.image_share, config.image_share])


def collate(samples: Sequence[Sample], crop: int = 0, frames: int = 0) -> Batch:
    """Pad to the longest sample, and to at least `crop` and `frames`, by repeating the last frame, row and column."""
    longest, _, height, width = (max(sizes) for sizes in zip(*(each.pixels.shape for each in samples), strict=True))
    shape = (max(longest, frames), max(height, crop), max(width, crop))
    video = torch.empty(len(samples), 3, *shape)
    valid = torch.zeros(len(samples), 1, *shape)
    loss_mask = torch.zeros_like(valid)
    for index, (_, pixels, mask, error) in enumerate(samples):
        t, _, h, w = pixels.shape
        clip = pixels.transpose(0, 1)
        if (t, h, w) != shape:
            clip = F.pad(clip.float(), (0, shape[2] - w, 0, shape[1] - h, 0, shape[0] - t), mode="replicate")
        video[index] = clip
        if not error:
            valid[index, :, :t, :h, :w] = 1
            loss_mask[index, :, :t, :h, :w] = 1 if mask is None else mask.transpose(0, 1) / 255
    return {
        "video": video.div_(127.5).sub_(1),
        "loss_mask": loss_mask,
        "valid": valid,
        "name": [each.name for each in samples],
        "error": [each.error for each in samples],
    }
