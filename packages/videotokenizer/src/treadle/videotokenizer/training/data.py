"""Training and validation samples.

A batch is a dict. `video` is (batch, 3, frames, height, width) in [-1, 1]. `valid`, with one channel, is 0 on padding
and 1 elsewhere. `loss_mask` is shaped alike, in [0, 1]. `name` lists each sample's file, and `error` says why it
could not be read, or is empty.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from treadle.trainloop import Mix
from treadle.videotokenizer.input_files import digest_of, printable
from treadle.videotokenizer.training.config import ClipConfig
from treadle.videotokenizer.training.index import TrainingFile
from treadle.videotokenizer.video import Video
from treadle.videotokenizer.video.reader import FrameCursor

Batch = dict[str, Any]
T = TypeVar("T")

_SHORTEST_EPOCH = 4096  # A small set is repeated, so that it fills whole batches on any number of ranks.
FILES_PER_HELD_OUT = 10  # Of those that are held out whole: stills, and the samples of shards.


class FrameRange(NamedTuple):
    """The frames `start` to `stop` among those that are kept of a file."""

    source: TrainingFile
    start: int
    stop: int

    @property
    def indices(self) -> Sequence[int]:
        """Where these frames are among all of the file's."""
        return self.source.kept[self.start : self.stop]

    def record(self) -> tuple[int | str, ...]:
        """Return what tells these frames from others of the same file, for a digest."""
        return (self.start, self.stop, digest_of(self.indices)) if self.source.is_thinned else (self.start, self.stop)


class ClipSample(NamedTuple):
    """One sample: uint8 `pixels` (frames, 3, height, width), and its `mask`, if any, with one channel."""

    name: str
    pixels: Tensor
    mask: Tensor | None = None
    error: str = ""


def split(files: list[TrainingFile], config: ClipConfig, frames: int) -> tuple[list[FrameRange], list[FrameRange]]:
    """Return the ranges to train on, and those held out: the last frames of some videos, and one still in ten.

    A video too short to spare them is trained on whole. `frames` is the length of a training clip.
    """
    long = [each for each in files if len(each.kept) >= config.held_out_frames + max(frames, 2)]
    stills = [each for each in files if each.video.frames == 1]
    chosen = spread(long, config.held_out_files)
    chosen += spread(stills, min(config.held_out_files, math.ceil((len(stills) - 1) / FILES_PER_HELD_OUT)))
    cuts = {each.name: max(0, len(each.kept) - config.held_out_frames) for each in chosen}
    training = [FrameRange(each, 0, cuts.get(each.name, len(each.kept))) for each in files]
    held_out = [FrameRange(each, cuts[each.name], len(each.kept)) for each in chosen]
    return [part for part in training if part.stop], held_out


def spread(files: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of the files, evenly spaced."""
    count = min(count, len(files))
    return [files[index * len(files) // count] for index in range(count)]


class FrameReader:
    """A dataset of whole ranges, resized to `short_side`. If all fit in `cache_mb`, each file is decoded once."""

    def __init__(self, ranges: Sequence[FrameRange], short_side: int | None, cache_mb: float) -> None:
        self.ranges, self._short_side = ranges, short_side
        pixels = sum(
            math.prod(self.size(each.video)) * (each.video.frames + (each.mask.frames if each.mask else 0))
            for each, _, _ in ranges
        )
        self._caching = 0 < 3 * pixels <= cache_mb * 2**20
        self._cache: dict[str, Tensor | None] = {}

    def __len__(self) -> int:
        return len(self.ranges)

    def __getitem__(self, index: int) -> ClipSample:
        return self.read(self.ranges[index])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": {}}  # A spawned worker fills its own.

    def record(self) -> dict[str, str]:
        """Return a digest of the files, and one of which frames are cut from them at what size."""
        parts = sorted(self.ranges, key=lambda part: part.source.digest)
        cuts = ((*part.record(), *self.size(part.source.video)) for part in parts)
        return {"fingerprint": digest_of(part.source.digest for part in parts), "cut": digest_of(cuts)}

    def size(self, video: Video) -> tuple[int, int]:
        if self._short_side is None or min(video.height, video.width) <= self._short_side:
            return video.height, video.width
        return video.scaled(self._short_side)

    def read(self, part: FrameRange) -> ClipSample:
        """Return the pixels and mask of a range. A file that fails gives one blank frame, and the reason."""
        try:
            return self.read_or_raise(part)
        except (ValueError, OSError) as error:
            blank = torch.zeros(1, 3, *self.size(part.source.video), dtype=torch.uint8)
            return ClipSample(part.source.name, blank, error=printable(error))

    def read_or_raise(self, part: FrameRange) -> ClipSample:
        source, indices = part.source, part.indices
        size = self.size(source.video)
        pixels, mask = self._clip(source.video, indices, size), None
        if source.mask is not None:
            mask = self._clip(source.mask, [0] if source.mask.frames == 1 else indices, size)
            mask = mask.amax(1, keepdim=True).expand(len(indices), -1, -1, -1)
        return ClipSample(source.name, pixels, mask)

    def _clip(self, video: Video, indices: Sequence[int], size: tuple[int, int]) -> Tensor:
        key = f"{video.path} {size}"
        if self._caching and key not in self._cache:
            try:
                self._cache[key] = torch.from_numpy(video.clip(0, video.frames, size=size))
            except ValueError:  # Other parts of the file may still be readable, as they would be with no cache.
                self._cache[key] = None
        whole, lie_together = self._cache.get(key), indices[-1] - indices[0] + 1 == len(indices)
        if whole is not None:
            clip = whole[indices[0] : indices[-1] + 1] if lie_together else whole[list(indices)]
        elif lie_together:
            clip = torch.from_numpy(video.clip(indices[0], len(indices), size=size))
        else:
            clip = torch.from_numpy(np.stack(FrameCursor(video, size).read(indices)))
        return clip.permute(0, 3, 1, 2)


class RandomClips(Dataset[ClipSample]):
    """A dataset of every run of `length` frames in the ranges, resized, cropped, flipped and reversed at random.

    It uses Python's generator, which the loader seeds for each sample. By its `fingerprint` the trainer refuses to
    resume on other files.
    """

    def __init__(self, ranges: Sequence[FrameRange], reader: FrameReader, config: ClipConfig, length: int) -> None:
        self._ranges, self._reader, self._config, self._length = ranges, reader, config, length
        self._firsts = [0, *accumulate(part.stop - part.start - length + 1 for part in ranges)]
        self.fingerprint = digest_of((part.source.digest, *part.record()) for part in ranges)

    def spread(self, count: int) -> Dataset[ClipSample]:
        """Return `count` of the clips, evenly spread over the files."""
        return Subset(self, [(2 * index + 1) * self._firsts[-1] // (2 * count) for index in range(count)])

    def __len__(self) -> int:
        return self._firsts[-1] * math.ceil(_SHORTEST_EPOCH / self._firsts[-1])

    def __getitem__(self, index: int) -> ClipSample:
        index %= self._firsts[-1]
        which = bisect_right(self._firsts, index) - 1
        start = self._ranges[which].start + index - self._firsts[which]
        sample = self._reader.read(FrameRange(self._ranges[which].source, start, start + self._length))
        return augmented(sample, self._config)


def augmented(sample: ClipSample, config: ClipConfig) -> ClipSample:
    """Return a sample resized, cropped, flipped, reversed and turned at random, by Python's generator."""
    height, width = sample.pixels.shape[2:]
    rows, columns = config.size
    room = min(height / rows, width / columns)
    if random.random() < config.resize_chance and room > 1:
        shrink = min(config.max_shrink, room) ** random.random()
        rows, columns = round(rows * shrink), round(columns * shrink)
    top, left = (random.randint(0, max(0, spare)) for spare in (height - rows, width - columns))
    flips = [dim for dim, allowed in ((3, config.flip), (0, config.reverse)) if random.random() < 0.5 and allowed]
    is_square = config.size[0] == config.size[1]
    quarter_turns = random.randrange(0, 4, 1 if is_square else 2) if config.turn else 0

    def augment(clip: Tensor, mode: str) -> Tensor:
        clip = clip[:, :, top : top + rows, left : left + columns]
        if (rows, columns) != config.size:
            clip = F.interpolate(clip, config.size, mode=mode, antialias=True)
        clip = clip.flip(flips)
        return clip.rot90(quarter_turns, (2, 3)) if quarter_turns else clip

    mask = None if sample.mask is None else augment(sample.mask, "bilinear")
    return sample._replace(pixels=augment(sample.pixels, "bicubic"), mask=mask)


def training_set(reader: FrameReader, config: ClipConfig, frames: int) -> RandomClips | Mix:
    """Return a dataset of clips of the videos and crops of the stills."""
    videos = [part for part in reader.ranges if part.source.video.frames > 1]
    stills = [part for part in reader.ranges if part.source.video.frames == 1]
    sets = [RandomClips(group, reader, config, length) for group, length in ((videos, frames), (stills, 1)) if group]
    return sets[0] if len(sets) == 1 else Mix(sets, [1 - config.image_share, config.image_share])


def even_sample(data: RandomClips | Mix, config: ClipConfig, count: int) -> Dataset[ClipSample]:
    """Return `count` samples of a `training_set`, in which each file has the share that it has in training."""
    if isinstance(data, RandomClips):
        return data.spread(count)
    (videos, stills), of_stills = data.datasets, round(config.image_share * count)
    return ConcatDataset([videos.spread(count - of_stills), stills.spread(of_stills)])


def collate(samples: Sequence[ClipSample], size: tuple[int, int] = (0, 0), frames: int = 0) -> Batch:
    """Pad to the longest sample, and to at least `size` and `frames`, by repeating the last frame, row and column."""
    longest, _, height, width = (max(sizes) for sizes in zip(*(each.pixels.shape for each in samples), strict=True))
    shape = (max(longest, frames), max(height, size[0]), max(width, size[1]))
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
