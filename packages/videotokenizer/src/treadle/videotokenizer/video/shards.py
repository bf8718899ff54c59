"""Tar shards of media, as data sets are published. `treadle.trainloop.Shards` reads them; this gives their files."""

import os
import tempfile
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle import trainloop
from treadle.trainloop.config import check_range
from treadle.videotokenizer.video.files import is_tar


@dataclass
class ShardConfig:
    """The keys under `shards`, which say how tar shards are shuffled and cached.

    Args:
        window: How many shards the shuffle draws samples from at a time.
        cache_dir: The folder that caches remote and compressed shards. By default it is in the temporary folder.
        cache_gb: The size limit of that cache, in GB. By default it is half of the free space on its disk, up to 100.
    """

    window: int = 16
    cache_dir: str | None = None
    cache_gb: float | None = None

    def __post_init__(self) -> None:
        check_range(self, "window", low=1, high=4096, prefix="shards.")
        check_range(self, "cache_gb", low=1e-9, high=1e9, prefix="shards.")


class ShardSample(NamedTuple):
    """A sample: its `name`, which is `SHARD/KEY`, and the bytes of its `members` by extension."""

    name: str
    members: dict[str, bytes]

    @contextmanager
    def as_file(self, extension: str) -> Iterator[Path]:
        """Yield a temporary file that holds a member. A ValueError or warning in the block names the member instead."""
        suffix = extension.rpartition(".")[2]
        with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
            # A name in a tar may be anything. Only a plain suffix is kept, as FFmpeg tells some formats by it.
            path = Path(folder, f"member.{suffix if suffix.isalnum() else 'bin'}")
            try:
                path.write_bytes(self.members[extension])
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
            with _renaming(str(path), f"{self.name}.{extension}"):
                yield path


class MediaShards:
    """A map-style dataset of the samples in WebDataset tar shards, whose members can be opened as files.

    A sample has a `name`, which is `SHARD/KEY`, and `members`, a dict from each extension to that member's bytes.
    `with sample.as_file("mp4") as path:` writes one member to a temporary file, for `probe` or `read_sound`. Warnings
    and ValueErrors from that block name the sample in place of the temporary file.

    Args:
        sources: The tar files, URLs or brace patterns, as `find_shards` returns them.
        config: The shuffle window and the cache.

    Attributes:
        dataset: The underlying `treadle.trainloop.Shards`. A `Loader` finds it under this name, and shuffles within its
            window.
        spans: The range of sample indices in each shard. The keys are the shards' paths below their common folder.
    """

    def __init__(self, sources: Sequence[str], config: ShardConfig) -> None:
        self.dataset = shards = trainloop.Shards(list(sources), **vars(config))
        if not is_tar(first := shards.locate(0)[0]):
            raise ValueError(f"{first} is no tar file. Shards of media must be tars, such as 'set/*.tar'.")
        spans, start, indices = {}, 0, range(len(shards))
        while start < len(shards):
            stop = bisect_left(indices, True, start, key=lambda index: index - shards.locate(index)[1] > start)
            spans[shards.locate(start)[0]], start = range(start, stop), stop
        root = os.path.commonprefix(list(spans)).rpartition("/")[0]  # noqa: RUF071 - `commonpath` would spoil a URL
        self._names = {place: place.removeprefix(f"{root}/") for place in spans}
        self.spans = {self._names[place]: span for place, span in spans.items()}

    def __len__(self) -> int:
        """Return the number of samples in all shards."""
        return len(self.dataset)

    def __getitem__(self, index: int) -> ShardSample:
        """Return one sample, with its `name`, its `members` and the method `as_file`."""
        members = dict(self.dataset[index])
        shard, key = self._names[self.dataset.locate(index)[0]], members.pop("__key__").removeprefix("./")
        return ShardSample(f"{shard}/{key}", members)


@contextmanager
def _renaming(path: str, name: str) -> Iterator[None]:
    """Put `name` in the place of `path` in a ValueError, and in the warnings, which are held back until the end."""
    show, held = warnings.showwarning, []

    def hold(message: Warning | str, category: type[Warning], *more: Any, **options: Any) -> None:
        if path in str(message):
            held.append(category(str(message).replace(path, name)))
        else:
            show(message, category, *more, **options)

    # `catch_warnings` would make Python forget what it has shown, and a member may be read in every epoch.
    warnings.showwarning = hold
    try:
        yield
    except ValueError as error:
        if path in str(error):
            raise ValueError(str(error).replace(path, name)) from error
        raise
    finally:
        warnings.showwarning = show
    for warning in held:
        warnings.warn(warning, stacklevel=1)
