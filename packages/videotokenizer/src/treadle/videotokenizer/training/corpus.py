import logging
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from treadle.trainloop import Ranks
from treadle.videotokenizer.input_files import digest_of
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
from treadle.videotokenizer.video import sample_clips

log = logging.getLogger(__name__)

_CALIBRATION_TOKENS = 8  # Along each side of a clip.
_CALIBRATION_CLIPS = 32


class Corpus:
    """The frames of a run's `data` and `val_data`. Without `val_data`, some of `data` is held out to validate on.

    Attributes:
        usable: The files of both that could be indexed.
        skipped: Why each of the others cannot be used, by name.
    """

    def __init__(self, config: TrainConfig, ranks: Ranks, *, resuming: bool) -> None:
        self._must_match = resuming and not config.new_data
        self._config, self._model, clips = config, architecture_of(config), config.clips
        self._frames = clips.frames if self._model.is_video else 1
        self.usable: list[TrainingFile] = []
        self.skipped: dict[str, str] = {}
        sources = self._index(config.data or str(sample_clips()), "index.json", self._frames, ranks)
        if config.val_data is None:
            training, validation = split(sources, clips, self._frames)
        else:
            held_out = self._index(config.val_data, "val_index.json", 1, ranks)
            validation = [FrameRange(each, 0, min(each.video.frames, clips.held_out_frames)) for each in held_out]
            taken = {each.video.path.resolve() for each in held_out}
            training = [FrameRange(s, 0, s.video.frames) for s in sources if s.video.path.resolve() not in taken]
            if not training:
                raise ValueError("Every file of data is in val_data too. Leave val_data out to keep some frames apart.")
        if ranks.is_main:
            count = sum(part.stop - part.start for part in training)
            log.info("Training on %d frames of %d files; validating on %d.", count, len(training), len(validation))
        self.has_masks = any(part.source.mask for part in training + validation)
        self._reader = FrameReader(training, clips.short_side, clips.cache_mb / max(1, config.workers))
        self.training_set = training_set(self._reader, clips, self._frames)
        self.validation_set = FrameReader(validation, clips.short_side, cache_mb=0)

    def validation_record(self) -> dict[str, str]:
        """Return a digest of the validation files, and one of which frames are cut from them at what size."""
        parts = sorted(self.validation_set.ranges, key=lambda part: part.source.digest)
        cuts = ((start, stop, *self.validation_set.size(source.video)) for source, start, stop in parts)
        return {"fingerprint": digest_of(part.source.digest for part in parts), "cut": digest_of(cuts)}

    def even_sample(self, count: int) -> Dataset[ClipSample]:
        """Return `count` training samples that stand for all of them."""
        return even_sample(self.training_set, self._config.clips, count)

    def calibration_clips(self) -> Tensor:
        """Return a few small training clips of whole tokens for the linear start, the same for the same seed."""
        model = self._model
        clips = replace(self._config.clips, crop=_CALIBRATION_TOKENS * model.spatial_compression)
        frames = 1 + 2 * model.frames_per_token if model.is_video else 1
        samples = training_set(self._reader, clips, min(frames, self._frames))
        state = random.getstate()
        try:
            random.seed(self._config.seed)
            count = _CALIBRATION_CLIPS * (1 if model.is_video else 3)
            chosen = [samples[random.randrange(len(samples))] for _ in range(count)]
        finally:
            random.setstate(state)
        if not (readable := [sample for sample in chosen if not sample.error]):
            raise ValueError(chosen[0].error)
        video: Tensor = collate(readable, clips.crop, frames)["video"]
        return video

    def _index(self, data: str, cache_name: str, min_frames: int, ranks: Ranks) -> list[TrainingFile]:
        """Return the usable files. Rank 0 reads them, and tells the others what it found, or what went wrong."""
        found: Any = None
        if ranks.is_main:
            try:
                cache, limit = Path(self._config.run_dir) / cache_name, self._config.clips.max_skipped
                found = build_index(data, cache, min_frames=min_frames, max_skipped=limit, must_match=self._must_match)
            except (ValueError, OSError) as error:
                found = error
        if isinstance(found := ranks.broadcast(found), Exception):
            raise found
        sources, skipped = found
        self.usable += sources
        self.skipped |= {f"val_data/{name}" if name in self.skipped else name: why for name, why in skipped.items()}
        return list(sources)
