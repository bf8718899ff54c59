"""Open what a user names as data: a store as it is, a media folder by extracting it first."""

from dataclasses import dataclass
from pathlib import Path

from treadle.flowaudio.data.dataset import Clips
from treadle.flowaudio.data.encoding import Cutting
from treadle.flowaudio.data.extract import extract
from treadle.flowaudio.data.media import list_media
from treadle.flowaudio.data.samples import sample_media
from treadle.flowaudio.data.store import digest, is_store, item_shapes, made_by, open_store
from treadle.flowaudio.model_config import ModelConfig
from treadle.flowaudio.parts.frozen_parts import Parts
from treadle.trainloop import Ranks


@dataclass(frozen=True)
class Sources:
    """Opens data for one model. The stores of media folders go under `cache`. Every rank must make the same calls."""

    config: ModelConfig
    parts: Parts
    ranks: Ranks
    cache: Path
    frame_batch: int = 16

    def open(
        self, source: str | None, *, normalize: bool, captions: str | None = None, media: str | None = None
    ) -> Clips:
        """Return all the clips of `source`; None stands for the embedded samples.

        Args:
            captions: The caption table of a media folder.
            media: The folder that a store was extracted from.
        """
        path = None if source is None else Path(source).expanduser()
        if path is not None and is_store(path):
            if captions is not None:
                raise ValueError(f"{path} is a store, whose captions are fixed. Give {captions} to extract instead.")
            files = [] if media is None else list_media(Path(media).expanduser()).files
        else:
            table = None if captions is None else Path(captions).expanduser()
            listed = sample_media() if path is None else list_media(path, table)
            cutting = Cutting(self.config.duration_s, normalize)
            places = [each and str(each.resolve()) for each in (path, table)]
            path = self.cache / f"store_{digest([places, normalize, made_by(self.parts, cutting.duration_s)])}"
            extract(listed, path, self.parts, cutting, self.ranks, batch_size=self.frame_batch)
            files = listed.files
        store = open_store(path)
        store.check(self.config, self.parts)
        shapes = item_shapes(self.parts, self.config.duration_s)
        return Clips(store, range(len(store.items)), shapes, store.locate(files) if files else {})
