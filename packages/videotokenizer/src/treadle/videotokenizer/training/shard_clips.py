"""Clips from tar shards. A set may have millions of samples, so nothing is known of one until it is read."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import cast

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from treadle.videotokenizer.input_files import digest_of, printable
from treadle.videotokenizer.training.config import ClipConfig
from treadle.videotokenizer.training.data import (
    FILES_PER_HELD_OUT,
    ClipSample,
    FrameRange,
    FrameReader,
    augmented,
    spread,
)
from treadle.videotokenizer.training.index import TrainingFile, check_lengths, kept_frames
from treadle.videotokenizer.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, MediaShards, probe
from treadle.videotokenizer.video.files import MASK
from treadle.videotokenizer.video.shards import ShardSample

# Validation, the linear start and the latent statistics keep to this many shards, which may have to be fetched.
_SAMPLED_SHARDS = 8


class ShardSplit:
    """Divides the samples of a run's `data` into those to train on and, if `hold_out`, a few to validate on.

    Args:
        taken: The shards of `val_data`, which training leaves out if `data` names them too.
    """

    def __init__(self, shards: MediaShards, config: ClipConfig, *, hold_out: bool, taken: MediaShards | None) -> None:
        self._shards = shards
        places = {_place(taken, span) for span in taken.spans.values()} if taken else set()
        spans = [span for span in shards.spans.values() if _place(shards, span) not in places]
        if not spans:
            raise ValueError("Every shard of data is in val_data too. Leave val_data out to keep some samples apart.")
        sampled = [index for span in spread(spans, _SAMPLED_SHARDS) for index in span]
        count = min(config.held_out_files, math.ceil((len(sampled) - 1) / FILES_PER_HELD_OUT)) if hold_out else 0
        self.held_out = spread(sampled, count)
        self._sampled = sorted(set(sampled) - set(self.held_out))
        indices = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        self.training = np.delete(indices, indices.searchsorted(self.held_out))
        self._fingerprint = digest_of([shards.dataset.fingerprint, self.held_out, *spans])

    def training_set(self, config: ClipConfig, frames: int, global_batch: int) -> Dataset[ClipSample]:
        """Return a dataset of one clip from each training sample. A set that fills no batch is repeated."""
        indices = np.tile(self.training, math.ceil(global_batch / len(self.training)))
        clips = ShardClips(self._shards, config, frames, self._fingerprint)
        return Subset(clips, cast(Sequence[int], indices))  # A list would take five times the memory.

    def even_sample(self, config: ClipConfig, frames: int, count: int) -> Dataset[ClipSample]:
        """Return `count` clips of training samples that are evenly spread, in the order of their shards."""
        indices = [self._sampled[(2 * index + 1) * len(self._sampled) // (2 * count)] for index in range(count)]
        return _OneByOne(ShardClips(self._shards, config, frames, self._fingerprint), indices)


class ShardClips(Dataset[ClipSample]):
    """A dataset of a random clip from each sample, cut as `RandomClips` does. A still gives its one frame."""

    def __init__(self, dataset: MediaShards, config: ClipConfig, frames: int, fingerprint: str) -> None:
        self.dataset, self._config, self._frames, self.fingerprint = dataset, config, frames, fingerprint

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> ClipSample:
        sample = _read(self.dataset[index], self._frames, self._config, anywhere=True)
        return augmented(sample, self._config)


class _OneByOne(Dataset[ClipSample]):
    """A `Subset` whose shards a `Loader` does not see. It would close the training's window, and fetch all at once."""

    def __init__(self, clips: ShardClips, indices: Sequence[int]) -> None:
        self._clips, self._indices = clips, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> ClipSample:
        return self._clips[self._indices[index]]


class FirstFrames(Dataset[ClipSample]):
    """A dataset of the first frames of some samples, to validate on. It keeps up to `cache_mb` of them in memory."""

    def __init__(self, shards: MediaShards, indices: Sequence[int], config: ClipConfig) -> None:
        self._shards, self._indices, self._config = shards, indices, config
        self._fingerprint = digest_of([shards.dataset.fingerprint, indices])
        self._cache: dict[int, ClipSample] = {}
        self._free_bytes = config.cache_mb * 2**20

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> ClipSample:
        if index in self._cache:
            return self._cache[index]
        stored, config = self._shards[self._indices[index]], self._config
        sample = _read(stored, config.held_out_frames, config, anywhere=False)
        if (size := sum(each.nbytes for each in (sample.pixels, sample.mask) if each is not None)) <= self._free_bytes:
            self._cache[index], self._free_bytes = sample, self._free_bytes - size
        return sample

    def record(self) -> dict[str, str]:
        """Return a digest of the samples, and one of how they are cut."""
        config = self._config
        cut = digest_of([config.held_out_frames, config.short_side, *([config.fps] if config.fps else [])])
        return {"fingerprint": self._fingerprint, "cut": cut}


def _place(shards: MediaShards, span: range) -> str:
    place: str = shards.dataset.locate(span.start)[0]
    return place if "://" in place else str(Path(place).resolve())


def _read(sample: ShardSample, frames: int, config: ClipConfig, *, anywhere: bool) -> ClipSample:
    """Return a run of `frames` frames from `anywhere`, or else up to that many from the start.

    A sample that cannot be used gives one blank pixel, and the reason. A failure of the machine raises.
    """
    name = printable(sample.name)
    try:
        with ExitStack() as files:
            video, *masks = (probe(files.enter_context(sample.as_file(each))) for each in _picture_and_mask(sample))
            kept = kept_frames(video, config.fps)
            source = TrainingFile(name, video, masks[0] if masks else None, digest="", kept=kept)
            check_lengths(source, frames if anywhere else 1)
            length = min(frames, len(kept))
            start = random.randint(0, len(kept) - length) if anywhere else 0
            reader = FrameReader([], config.short_side, cache_mb=0)
            return reader.read_or_raise(FrameRange(source, start, start + length))
    except ValueError as error:
        return ClipSample(name, torch.zeros(1, 3, 1, 1, dtype=torch.uint8), error=printable(error))


def _picture_and_mask(sample: ShardSample) -> list[str]:
    """Return the extension of a sample's video, or else of its still, and then that of its mask if it has one."""
    names = {extension: PurePosixPath(f"key.{extension}") for extension in sample.members}
    media = {each: name for each, name in names.items() if name.suffix in VIDEO_SUFFIXES | IMAGE_SUFFIXES}
    pictures = [each for each, name in media.items() if not name.stem.endswith(MASK)]
    pictures = [each for each in pictures if media[each].suffix in VIDEO_SUFFIXES] or pictures
    if not pictures:
        raise ValueError(f"{sample.name} has no video or image among its members: {', '.join(sample.members)}.")
    masks = [each for each, name in media.items() if name.stem in (f"key{MASK}", media[pictures[0]].stem + MASK)]
    if several := next((found for found in (pictures, masks) if len(found) > 1), None):
        raise ValueError(f"{sample.name} has the members {', '.join(several)}, and it is not clear which to use.")
    return pictures + masks
