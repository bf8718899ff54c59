"""Finding the clips of the input files, and grouping those that are still to be encoded."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.videotokenizer.input_files import digest_of, printable
from treadle.videotokenizer.media_index import MediaIndex
from treadle.videotokenizer.sets.cutting import Cutting, FileCut
from treadle.videotokenizer.sets.shards import ClipKey, read_contents
from treadle.videotokenizer.video import Video, probe

log = logging.getLogger(__name__)

INDEX_FILE = "probes.json"
# A kill loses the shard that is being written. By default that is about 70 clips of 33×256×448.
_SHARD_PIXELS = 2**28
MAX_SHARD_CLIPS = 1024  # Reading a clip parses its shard's header.


class Source(NamedTuple):
    """An input file that can be read. Its clips are known by its `digest`, so it may be renamed or moved."""

    name: str
    digest: str
    video: Video
    cut: FileCut


class Clip(NamedTuple):
    source: Source
    number: int

    @property
    def key(self) -> ClipKey:
        return self.source.digest, self.number


class StoredClips(NamedTuple):
    """Where the clips of some sources are stored.

    Attributes:
        shards: The names of the shards that hold any of them.
        places: By digest, each clip's index in `shards` and its row there. Both are −1 for a clip that has no shard.
    """

    shards: list[str]
    places: dict[str, NDArray[np.int32]]

    def place_of(self, key: ClipKey) -> list[int] | None:
        """Return a clip's shard and row, or None if no source has such a clip."""
        digest, number = key
        return list(self.places[digest][number]) if number < len(self.places.get(digest, ())) else None


def find_sources(
    files: Mapping[str, Path], folder: Path, cutting: Cutting, folder_rate: float
) -> tuple[list[Source], dict[str, str]]:
    """Return the files that can be cut, and by name why each other one cannot. Probes are kept in the set's folder."""
    index = MediaIndex(folder / INDEX_FILE, in_order=True)
    index.update(list(files.values()))
    sources, failures = [], {}
    for name, path in files.items():
        try:
            video, digest = index.video(path), index.digest(path)
            if path.is_dir():
                video, digest = probe(path, folder_rate=folder_rate), digest_of([digest, float(folder_rate)])
            sources.append(Source(printable(name), digest, video, cutting.cut(video)))
        except ValueError as error:
            log.error("failed: %s", printable(error))
            failures[printable(name)] = printable(error)
    return sources, failures


def find_stored(folder: Path, recipe: str, sources: Sequence[Source]) -> StoredClips:
    stored = StoredClips([], {each.digest: np.full((each.cut.clips, 2), -1, np.int32) for each in sources})
    for shard in read_contents(folder, recipe):
        is_used = False
        for row, (digest, number) in enumerate(shard.keys):
            if stored.place_of((digest, number)) == [-1, -1]:
                stored.places[digest][number], is_used = (len(stored.shards), row), True
        if is_used:
            stored.shards.append(shard.name)
    return stored


def missing_shards(sources: Sequence[Source], stored: StoredClips, size: int | None) -> Iterator[list[Clip]]:
    """Yield the clips of each shard that is still to be written. `size` is their number, by default by their pixels.

    A shard ends as soon as it is full. So whichever shards a killed job has written, the rest stay the same.
    """
    shard: list[Clip] = []
    pixels = 0
    for source in {each.digest: each for each in sources}.values():  # Copies of a file share their tokens.
        for number in np.flatnonzero(stored.places[source.digest][:, 0] < 0).tolist():
            shard.append(Clip(source, number))
            pixels += source.cut.pixels
            if len(shard) == (size or MAX_SHARD_CLIPS) or (size is None and pixels >= _SHARD_PIXELS):
                yield shard
                shard, pixels = [], 0
    if shard:
        yield shard


def batches(clips: Iterable[Clip], size: int | None, pixels: int) -> Iterator[list[Clip]]:
    """Yield runs of clips that have one shape: `size` at a time, or by default as many as have `pixels` together."""
    for (frames, (height, width)), alike in groupby(clips, lambda clip: (clip.source.cut.frames, clip.source.cut.size)):
        while batch := list(islice(alike, size or max(1, pixels // (frames * height * width)))):
            yield batch
