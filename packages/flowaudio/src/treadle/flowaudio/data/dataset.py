import dataclasses
import logging
import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from treadle.flowaudio.data import locks
from treadle.flowaudio.data import store as stores
from treadle.flowaudio.data.decoding import ExtractSettings
from treadle.flowaudio.data.encoding import Batching
from treadle.flowaudio.data.extract import Extraction
from treadle.flowaudio.data.groups import VIDEO_ARRAYS, StoredClip, digest
from treadle.flowaudio.data.media import MediaFile, sample_media
from treadle.flowaudio.data.shards import list_source
from treadle.flowaudio.data.store import FeatureStore, made_by
from treadle.flowaudio.model_config import ModelConfig
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.trainloop import Ranks
from treadle.videotokenizer.video import ShardConfig, note_lines

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureDataset:
    """A dataset of some of a store's clips. Each is a dict of its arrays, with `video_exist` and `text_exist`."""

    store: FeatureStore
    rows: Sequence[int]  # The clips' indices in the store.
    # The shape of each array. A clip with no video gets zeros of these shapes, which its mask then hides.
    shapes: Mapping[str, tuple[int, int]]
    files: Mapping[str, MediaFile] = field(default_factory=dict)  # Where each source file is, if that is known.
    draws_captions: bool = False  # Draw one of a clip's captions each time, instead of taking its first.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        item, row = self.item(index), self.rows[index]
        # `Loader` seeds the generator by the sample's position in the run, so a resumed run draws the same.
        caption = random.randint(0, len(item.more_captions)) if self.draws_captions else 0
        absent = () if item.has_video else VIDEO_ARRAYS
        arrays = {name: torch.zeros(self.shapes[name]) for name in absent}
        arrays |= {name: self.store.read(row, name, caption) for name in self.shapes if name not in absent}
        return {**arrays, "video_exist": torch.tensor(item.has_video), "text_exist": torch.tensor(bool(item.caption))}

    @property
    def fingerprint(self) -> str:
        """A hash of which clips these are, by which the trainer tells on a resume that they have changed."""
        return digest([self.store.fingerprint, list(self.rows)])

    def item(self, index: int) -> StoredClip:
        return self.store.items[self.rows[index]]

    def items(self) -> list[StoredClip]:
        return [self.store.items[row] for row in self.rows]

    def only(self, rows: Sequence[int]) -> "FeatureDataset":
        """Return a dataset of these rows of the same store."""
        return dataclasses.replace(self, rows=rows)

    def spread(self, most: int | None) -> "FeatureDataset":
        """Return a dataset of at most `most` of these clips, evenly spaced. None keeps them all."""
        if most is None or most >= len(self):
            return self
        return self.only([self.rows[index * len(self) // most] for index in range(most)])


@dataclass(frozen=True)
class DatasetOpener:
    """Opens datasets for one model, extracting media under `cache`. Every rank must make the same calls."""

    config: ModelConfig
    parts: FrozenParts
    ranks: Ranks
    cache: Path
    in_use: ExitStack  # Until this is closed, no extraction can change the stores that were opened.
    frame_batch: int = 16
    captions_as_first_release: bool = False
    shards: ShardConfig = field(default_factory=ShardConfig)

    def open(
        self, source: str | None, *, normalize: bool, captions: str | None = None, media: str | None = None
    ) -> FeatureDataset:
        """Return all the clips of `source`; None stands for the embedded samples.

        Args:
            captions: The caption table of a media folder or of shards.
            media: The folder or shards that a store was extracted from.
        """
        path = None if source is None else Path(source).expanduser()
        if path is not None and stores.is_store(path):
            if captions is not None:
                raise ValueError(f"{path} is a store, whose captions are fixed. Give {captions} to extract instead.")
            files = [] if media is None else list_source(media, None, self.shards, self.ranks).files
        else:
            if media is not None and self.ranks.is_main:
                log.warning("The media folder %s is not used: it stands in only for the sounds of a store.", media)
            table = None if captions is None else Path(captions).expanduser()
            if source is None:
                listed = sample_media()
            else:
                as_first_release = self.captions_as_first_release
                listed = list_source(source, table, self.shards, self.ranks, as_first_release=as_first_release)
            settings = ExtractSettings(self.config.duration_s, normalize)
            places = [each and str(each.resolve()) for each in (path, table)]
            path = self.cache / f"store_{digest([places, normalize, made_by(self.parts, settings.duration_s)])}"
            path = Extraction(listed, self.parts, settings, self.ranks, Batching(self.frame_batch)).into_cache(path)
            files = listed.files
        if (path / stores.MANIFEST).is_file():
            self.in_use.enter_context(locks.reading(path))
        store = stores.open_store(path)
        store.check(self.config, self.parts)
        for line in note_lines(stores.by_reason(store.skipped)) if self.ranks.is_main else ():
            log.warning("%s", line)
        shapes = stores.item_shapes(self.parts, self.config.duration_s)
        return FeatureDataset(store, range(len(store.items)), shapes, store.locate(files) if files else {})
