import logging
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from treadle.trainloop import Ranks
from treadle.videotokenizer.input_files import digest_of
from treadle.videotokenizer.training.callbacks import ShardSamples
from treadle.videotokenizer.training.config import TrainConfig, architecture_of
from treadle.videotokenizer.training.data import (
    ClipSample,
    FrameRange,
    FrameReader,
    collate,
    even_sample,
    split,
    training_set,
)
from treadle.videotokenizer.training.index import TrainingFile, build_index
from treadle.videotokenizer.training.shard_clips import FirstFrames, ShardSplit
from treadle.videotokenizer.video import MediaShards, find_shards, sample_clips
from treadle.videotokenizer.video.files import has_media

log = logging.getLogger(__name__)

_CALIBRATION_TOKENS = 8  # Along each side of a clip.
_CALIBRATION_CLIPS = 32


class Corpus:
    """The frames of a run's `data` and `val_data`. Without `val_data`, some of `data` is held out to validate on.

    Each of the two is either files or tar shards.

    Attributes:
        usable: The files of both that could be indexed.
        skipped: Why each of the others cannot be used, by name.
        amount: How much is trained on, in words.
        shard_samples: Those that the run takes from shards, if any. None of them is looked at beforehand.
    """

    def __init__(self, config: TrainConfig, ranks: Ranks, *, resuming: bool) -> None:
        self._must_match = resuming and not config.new_data
        self._config, self._model, self._ranks, clips = config, architecture_of(config), ranks, config.clips
        self._frames = clips.frames if self._model.is_video else 1
        self.usable: list[TrainingFile] = []
        self.skipped: dict[str, str] = {}
        data = self._open(config.data or str(sample_clips()), "index.json", self._frames)
        val_data = None if config.val_data is None else self._open(config.val_data, "val_index.json", 1)

        self._training: ShardSplit | FrameReader
        self.validation_set: FirstFrames | FrameReader
        if isinstance(data, MediaShards):
            taken = val_data if isinstance(val_data, MediaShards) else None
            self._training = ShardSplit(data, clips, hold_out=val_data is None, taken=taken)
            self.training_set: Dataset[ClipSample] = self._training.training_set(
                clips, self._frames, config.global_batch
            )
            self.validation_set = FirstFrames(data, self._training.held_out, clips)
            self.amount = f"{len(self._training.training)} samples of {len(data.spans)} shards"
        else:
            training, held_out = self._split_files(data, val_data)
            self._training = FrameReader(training, clips.short_side, clips.cache_mb / max(1, config.workers))
            self.training_set = training_set(self._training, clips, self._frames)
            self.validation_set = FrameReader(held_out, clips.short_side, cache_mb=0)
            self.amount = f"{sum(part.stop - part.start for part in training)} frames of {len(training)} files"
        if isinstance(val_data, MediaShards):
            self.validation_set = FirstFrames(val_data, range(len(val_data)), clips)
        elif val_data is not None:
            firsts = [FrameRange(each, 0, min(len(each.kept), clips.held_out_frames)) for each in val_data]
            self.validation_set = FrameReader(firsts, clips.short_side, cache_mb=0)
        if ranks.is_main:
            count = len(self.validation_set)
            log.info("Training on %s%s.", self.amount, f"; validating on {count}" if count else ", without validation")

        shards = [each for each in (data, val_data) if isinstance(each, MediaShards)]
        fingerprint = digest_of(each.dataset.fingerprint for each in shards)
        per_step = config.global_batch if self.trains_on_shards else 0
        self.shard_samples = ShardSamples(sum(map(len, shards)), per_step, fingerprint) if shards else None
        self.may_have_masks = bool(shards) or any(file.mask for file in self.usable)

    @property
    def trains_on_shards(self) -> bool:
        """Whether `data` is shards."""
        return isinstance(self._training, ShardSplit)

    def even_sample(self, count: int) -> Dataset[ClipSample]:
        """Return `count` training samples that stand for all of them."""
        clips = self._config.clips
        if isinstance(self._training, ShardSplit):
            return self._training.even_sample(clips, self._frames, count)
        return even_sample(training_set(self._training, clips, self._frames), clips, count)

    def calibration_clips(self) -> Tensor:
        """Return a few small training clips of whole tokens for the linear start, the same for the same seed."""
        model = self._model
        clips = replace(self._config.clips, crop=_CALIBRATION_TOKENS * model.spatial_compression, crop_width=None)
        frames = 1 + 2 * model.frames_per_token if model.is_video else 1
        count, length = _CALIBRATION_CLIPS * (1 if model.is_video else 3), min(frames, self._frames)
        state = random.getstate()
        try:
            random.seed(self._config.seed)
            if isinstance(self._training, ShardSplit):
                spread = self._training.even_sample(clips, length, count)
                chosen = [spread[index] for index in range(count)]
            else:
                samples = training_set(self._training, clips, length)
                chosen = [samples[random.randrange(len(samples))] for _ in range(count)]
        finally:
            random.setstate(state)
        if not (readable := [sample for sample in chosen if not sample.error]):
            raise ValueError(chosen[0].error)
        video: Tensor = collate(readable, clips.size, frames)["video"]
        return video

    def _split_files(
        self, files: list[TrainingFile], val_data: MediaShards | list[TrainingFile] | None
    ) -> tuple[list[FrameRange], list[FrameRange]]:
        """Return the ranges to train on, and those that are held out for want of `val_data`."""
        if val_data is None:
            return split(files, self._config.clips, self._frames)
        taken = set() if isinstance(val_data, MediaShards) else {each.video.path.resolve() for each in val_data}
        training = [FrameRange(each, 0, len(each.kept)) for each in files if each.video.path.resolve() not in taken]
        if not training:
            raise ValueError("Every file of data is in val_data too. Leave val_data out to keep some frames apart.")
        return training, []

    def _open(self, data: str, cache_name: str, min_frames: int) -> MediaShards | list[TrainingFile]:
        """Return the shards, or the usable files. Rank 0 looks, and tells the others what it found, or what failed."""
        found: Any = None
        if self._ranks.is_main:
            try:
                cache, clips = Path(self._config.run_dir) / cache_name, self._config.clips
                found = _shards_of(data) or build_index(
                    data,
                    cache,
                    min_frames=min_frames,
                    max_skipped=clips.max_skipped,
                    fps=clips.fps,
                    must_match=self._must_match,
                )
            except (ValueError, OSError) as error:
                found = error
        if isinstance(found := self._ranks.broadcast(found), Exception):
            raise found
        if isinstance(found, list):
            return MediaShards(found, self._config.shards)
        sources, skipped = found
        self.usable += sources
        self.skipped |= {f"val_data/{name}" if name in self.skipped else name: why for name, why in skipped.items()}
        return list(sources)


def _shards_of(data: str) -> list[str]:
    """Return the tar shards in `data`, or none if it has media files too."""
    if (tars := find_shards(data)) and has_media(data):
        log.warning("%s has media files, so its %d tar files are left out. A glob of them reads them.", data, len(tars))
        return []
    return tars
