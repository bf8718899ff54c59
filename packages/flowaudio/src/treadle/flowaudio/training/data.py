"""What a run trains and validates on."""

import dataclasses
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.flowaudio.data.dataset import DatasetOpener, FeatureDataset
from treadle.flowaudio.data.groups import SkippedInput, digest
from treadle.flowaudio.training.config import ObjectiveConfig, TrainConfig
from treadle.flowaudio.wording import counted
from treadle.trainloop import Mix

log = logging.getLogger(__name__)

_MAX_HELD_OUT_FILES = 1000
_MIN_VALIDATION_ITEMS = 64
_STATISTICS_CLIPS = 4096
_MAX_EPOCH = 2**48  # Samples. Past this, a float no longer tells where one set's share of them ends.
_MIN_LATENT_STD = 1e-3  # A channel that never varies must not divide by zero.
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class TrainingData:
    """A run's training `sets`, sampled in proportion to `shares`, and its held-out clips.

    In each set, either every clip has video or none has.
    """

    sets: list[FeatureDataset]
    shares: list[float]
    held_out: FeatureDataset
    skipped: list[SkippedInput]  # What was left out of any of them.

    @property
    def key(self) -> str:
        """A hash that changes with the training clips, their captions or their mix, but not with where they lie."""
        return digest([[(clips.store.key, len(clips)) for clips in self.sets], self.shares])

    def summary(self, config: TrainConfig) -> str:
        """Return how much is trained on, in words that name no file."""
        items = [item for clips in self.sets for item in clips.items()]
        videos, captioned = sum(item.has_video for item in items), sum(bool(item.caption) for item in items)
        clips = counted(len(items), "clip")
        return f"{clips} of {config.model.duration_s:g} s, {videos} with video and {captioned} with a caption"

    def mix(self, global_batch: int) -> Mix:
        """Mix the sets into one dataset: a whole number of batches, and long enough to include the smallest share."""
        least = max(sum(map(len, self.sets)), 2 * sum(self.shares) / min(self.shares))
        if least > _MAX_EPOCH:
            raise ValueError("One set's weight is so small that it would never be sampled. Raise it, or make it 0.")
        sets = [dataclasses.replace(clips, draws_captions=True) for clips in self.sets]
        return Mix(sets, self.shares, length=global_batch * math.ceil(least / global_batch))


def load_data(config: TrainConfig, opener: DatasetOpener) -> TrainingData:
    """Open the run's data, and hold some out unless there is `val_data`."""
    media = config.inference.media
    if config.val_data is None:
        everything = opener.open(config.data, normalize=True, captions=config.captions, media=media)
        main, held_out = hold_out(everything, config.val_fraction)
    else:
        main = opener.open(config.data, normalize=True, captions=config.captions)
        held_out = opener.open(config.val_data, normalize=False, media=media)
    weighted = [(main, 1.0), *((opener.open(more.path, normalize=True), more.weight) for more in config.more_data)]
    sets, shares = [], []
    for clips, weight in weighted:
        for has_video, factor in ((True, config.video_weight), (False, 1.0)):
            kind = clips.only([row for row in clips.rows if clips.store.items[row].has_video == has_video])
            if share := len(kind) * weight * factor:
                sets.append(kind)
                shares.append(share)
    if not sets:
        raise ValueError("Every training clip has video, and video_weight is 0. Raise it.")
    if opener.ranks.is_main:
        videos = sum(len(clips) for clips in sets if clips.item(0).has_video)
        validation = f"validating on {len(held_out)}" if len(held_out) else "without validation"
        log.info(f"Training on {counted(sum(map(len, sets)), 'clip')} ({videos} with video), {validation}.")
    stores = {clips.store.path: clips.store for clips in (*(clips for clips, _ in weighted), held_out)}
    return TrainingData(sets, shares, held_out, [skip for store in stores.values() for skip in store.skipped])


def hold_out(clips: FeatureDataset, fraction: float) -> tuple[FeatureDataset, FeatureDataset]:
    """Split into (training, held out) by source file, since clips of one file are alike.

    Videos and sounds each give their share, and the only file of a kind stays in training. Nothing is held out of a
    single clip, or if `fraction` is 0.
    """
    if not fraction or len(clips) < 2:
        return clips, clips.only([])
    items, held = clips.store.items, set()
    for has_video in (True, False):
        files = sorted({items[row].source for row in clips.rows if items[row].has_video == has_video}, key=digest)
        count = min(max(1, round(fraction * len(files))), len(files) - 1, _MAX_HELD_OUT_FILES)
        held.update(files[:count])
    rows = {row for row in clips.rows if items[row].source in held}
    if not rows:
        rows = set(clips.rows[-max(1, round(fraction * len(clips))) :][: len(clips) - 1])
    return clips.only([row for row in clips.rows if row not in rows]), clips.only(sorted(rows))


def latent_statistics(sets: Sequence[FeatureDataset], shares: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return the mean and deviation of each latent channel, as training meets them: each set counts by its share.

    About 4096 clips are read at most. They are picked at random, since every n-th might be each file's first.
    """
    count, sums, squares = 0.0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for clips, share in zip(sets, shares, strict=True):
        wanted = min(len(clips), math.ceil(_STATISTICS_CLIPS * share / sum(shares)))
        weight = share / wanted
        for row in sorted(random.Random(0).sample(clips.rows, wanted)):
            latents = clips.store.read(row, "mean").double()
            count += weight * len(latents)
            sums, squares = sums + weight * latents.sum(0), squares + weight * latents.square().sum(0)
    mean = sums / count
    return mean.float(), (squares / count - mean.square()).clamp(min=_MIN_LATENT_STD**2).sqrt().float()


@dataclass(frozen=True)
class ValidationDataset:
    """The held-out clips, each with its first caption, and with noise and a time that depend only on its index.

    So the same weights get the same loss at any step, seed, batch size or number of ranks. A small set is gone
    through several times, at other times `t`, to steady the mean.
    """

    clips: FeatureDataset
    objective: ObjectiveConfig

    def __len__(self) -> int:
        return len(self.clips) * math.ceil(_MIN_VALIDATION_ITEMS / len(self.clips))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        arrays = self.clips[index * len(self.clips) // len(self)]
        epsilon, noise = torch.randn(2, *arrays["mean"].shape, generator=torch.Generator().manual_seed(index))
        # Multiples of the golden ratio cover the quantiles of training's times more evenly than random numbers.
        gaussian = torch.special.ndtri(torch.tensor((index + 1) * _GOLDEN % 1, dtype=torch.float64)).float()
        t = torch.sigmoid(self.objective.t_mean + self.objective.t_std * gaussian)
        return {**arrays, "epsilon": epsilon, "noise": noise, "t": t}
