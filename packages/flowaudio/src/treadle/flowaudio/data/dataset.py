import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from treadle.flowaudio.data import store as stores
from treadle.flowaudio.data.encoding import ExtractSettings
from treadle.flowaudio.data.extract import extract
from treadle.flowaudio.data.media import list_media, sample_media
from treadle.flowaudio.data.store import FeatureStore, StoredClip, digest, made_by
from treadle.flowaudio.model_config import ModelConfig
from treadle.flowaudio.parts.frozen_parts import FrozenParts
from treadle.trainloop import Ranks


@dataclass(frozen=True)
class FeatureDataset:
    """A dataset of some of a store's clips. Each is a dict of its arrays, with `video_exist` and `text_exist`."""

    store: FeatureStore
    rows: Sequence[int]  # The clips' indices in the store.
    # The shape of each array. A clip with no video gets zeros of these shapes, which its mask then hides.
    shapes: Mapping[str, tuple[int, int]]
    files: Mapping[str, Path] = field(default_factory=dict)  # Where each source file is, if that is known.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        item, row = self.item(index), self.rows[index]
        absent = () if item.has_video else stores.VIDEO_ARRAYS
        arrays = {name: torch.zeros(self.shapes[name]) for name in absent}
        arrays |= {name: self.store.read(row, name) for name in self.shapes if name not in absent}
        return {**arrays, "video_exist": torch.tensor(item.has_video), "text_exist": torch.tensor(bool(item.caption))}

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
    """Opens datasets for one model, extracting media folders under `cache`. Every rank must make the same calls."""

    config: ModelConfig
    parts: FrozenParts
    ranks: Ranks
    cache: Path
    frame_batch: int = 16

    def open(
        self, source: str | None, *, normalize: bool, captions: str | None = None, media: str | None = None
    ) -> FeatureDataset:
        """Return all the clips of `source`; None stands for the embedded samples.

        Args:
            captions: The caption table of a media folder.
            media: The folder that a store was extracted from.
        """
        path = None if source is None else Path(source).expanduser()
        if path is not None and stores.is_store(path):
            if captions is not None:
                raise ValueError(f"{path} is a store, whose captions are fixed. Give {captions} to extract instead.")
            files = [] if media is None else list_media(Path(media).expanduser()).files
        else:
            table = None if captions is None else Path(captions).expanduser()
            listed = sample_media() if path is None else list_media(path, table)
            settings = ExtractSettings(self.config.duration_s, normalize)
            places = [each and str(each.resolve()) for each in (path, table)]
            path = self.cache / f"store_{digest([places, normalize, made_by(self.parts, settings.duration_s)])}"
            extract(listed, path, self.parts, settings, self.ranks, self.frame_batch)
            files = listed.files
        store = stores.open_store(path)
        store.check(self.config, self.parts)
        shapes = stores.item_shapes(self.parts, self.config.duration_s)
        return FeatureDataset(store, range(len(store.items)), shapes, store.locate(files) if files else {})
