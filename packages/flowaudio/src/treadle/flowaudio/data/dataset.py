"""A store's clips as a dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from treadle.flowaudio.data.store import VIDEO_ARRAYS, Item, Store


@dataclass(frozen=True)
class Clips:
    """Some of a store's clips. Each is a dict of the store's arrays, with `video_exist` and `text_exist`.

    Attributes:
        rows: Their places in the store.
        shapes: Of one clip's arrays. A clip with no video gets zeros of these shapes, which its mask then hides.
        files: Where each source file is, if that is known.
    """

    store: Store
    rows: Sequence[int]
    shapes: Mapping[str, tuple[int, int]]
    files: Mapping[str, Path] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        item = self.item(index)
        arrays = {
            name: self.store.read(self.rows[index], name)
            if item.has_video or name not in VIDEO_ARRAYS
            else torch.zeros(shape)
            for name, shape in self.shapes.items()
        }
        return {**arrays, "video_exist": torch.tensor(item.has_video), "text_exist": torch.tensor(bool(item.caption))}

    def item(self, index: int) -> Item:
        return self.store.items[self.rows[index]]

    def items(self) -> list[Item]:
        return [self.store.items[row] for row in self.rows]

    def only(self, rows: Sequence[int]) -> "Clips":
        """Other rows of the same store."""
        return dataclasses.replace(self, rows=rows)

    def spread(self, most: int | None) -> "Clips":
        """At most so many of these clips, evenly spaced."""
        if most is None or most >= len(self):
            return self
        return self.only([self.rows[index * len(self) // most] for index in range(most)])
