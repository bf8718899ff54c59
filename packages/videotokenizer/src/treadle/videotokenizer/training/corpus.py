"""A run's files, divided into what is trained on and what is validated."""

import logging
import random
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from treadle.trainloop import Mix, Ranks
from treadle.videotokenizer.training.config import TrainConfig, architecture_of
from treadle.videotokenizer.training.data import Clips, Frames, Span, Whole, collate, split, training_set
from treadle.videotokenizer.training.index import Index, build_index
from treadle.videotokenizer.video import sample_clips

log = logging.getLogger(__name__)

_CALIBRATION_TOKENS = 8  # Along each side of a clip.
_CALIBRATION_CLIPS = 32


@dataclass
class Corpus:
    """`files` counts all that were found, and `skipped` those of them that cannot be used."""

    config: TrainConfig
    training: list[Span]
    validation: list[Span]
    files: int
    skipped: int

    @classmethod
    def find(cls, config: TrainConfig, ranks: Ranks) -> "Corpus":
        """Index `data` and `val_data`. Without the latter, some of the former is kept out of training."""
        clips, frames = config.clips, _clip_frames(config)
        index = _shared_index(config.data or str(sample_clips()), "index.json", frames, config, ranks)
        files, skipped = len(index.sources) + index.skipped, index.skipped
        if config.val_data is None:
            training, validation = split(index.sources, clips, frames)
        else:
            held_out = _shared_index(config.val_data, "val_index.json", 1, config, ranks)
            files, skipped = files + len(held_out.sources) + held_out.skipped, skipped + held_out.skipped
            validation = [Span(each, 0, min(each.video.frames, clips.held_out_frames)) for each in held_out.sources]
            taken = {each.video.path.resolve() for each in held_out.sources}
            training = [Span(s, 0, s.video.frames) for s in index.sources if s.video.path.resolve() not in taken]
            if not training:
                raise ValueError("Every file of data is in val_data too. Leave val_data out to keep some frames apart.")
        if ranks.is_main:
            count = sum(span.stop - span.start for span in training)
            log.info("Training on %d frames of %d files; validating on %d.", count, len(training), len(validation))
        return cls(config, training, validation, files, skipped)

    @property
    def has_masks(self) -> bool:
        return any(span.source.mask for span in self.training + self.validation)

    def training_set(self) -> Clips | Mix:
        return training_set(self.training, self._frames, self.config.clips, _clip_frames(self.config))

    def validation_set(self) -> Whole:
        return Whole(self.validation, self.config.clips)

    def calibration_clips(self) -> Tensor:
        """A few small training clips of whole tokens, the same for the same seed."""
        model = architecture_of(self.config)
        clips = replace(self.config.clips, crop=_CALIBRATION_TOKENS * model.spatial_compression)
        frames = 1 + 2 * model.frames_per_token if model.is_video else 1
        samples = training_set(self.training, self._frames, clips, min(frames, _clip_frames(self.config)))
        state = random.getstate()
        try:
            random.seed(self.config.seed)
            count = _CALIBRATION_CLIPS * (1 if model.is_video else 3)
            drawn = [samples[random.randrange(len(samples))] for _ in range(count)]
        finally:
            random.setstate(state)
        if not (readable := [sample for sample in drawn if not sample.error]):
            raise ValueError(drawn[0].error)
        video: Tensor = collate(readable, clips.crop, frames)["video"]
        return video

    @cached_property
    def _frames(self) -> Frames:
        clips = self.config.clips
        return Frames(self.training, clips.short_side, clips.cache_mb / max(1, self.config.workers))


def _clip_frames(config: TrainConfig) -> int:
    return config.clips.frames if architecture_of(config).is_video else 1


def _shared_index(data: str, cache_name: str, frames: int, config: TrainConfig, ranks: Ranks) -> Index:
    """Rank 0 reads the files and tells the others what it found, or what went wrong."""
    found: Index | ValueError | OSError | None = None
    if ranks.is_main:
        try:
            cache = Path(config.run_dir) / cache_name
            found = build_index(data, cache, min_frames=frames, max_skipped=config.clips.max_skipped)
        except (ValueError, OSError) as error:
            found = error
    found = ranks.broadcast(found)
    if isinstance(found, Exception):
        raise found
    assert found is not None
    return found
