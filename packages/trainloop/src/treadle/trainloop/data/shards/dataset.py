"""`Shards`: many tar, Parquet or JSON Lines files as one map-style dataset."""

import bisect
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from treadle.trainloop.checks import check_count, check_number
from treadle.trainloop.data.bad_samples import BadSample, is_fault_of_sample
from treadle.trainloop.data.shards.cache import GB, Cache
from treadle.trainloop.data.shards.copies import Copier
from treadle.trainloop.data.shards.files import Format, ShardFile, digest
from treadle.trainloop.data.shards.index import Index, Indexer
from treadle.trainloop.data.shards.layout import Layout
from treadle.trainloop.data.shards.listing import list_shards
from treadle.trainloop.data.shards.reading import OpenShards
from treadle.trainloop.resume import generators

_MAX_WINDOW = 4096


class Shards(Dataset[Any]):
    """A map-style dataset over WebDataset tars, Parquet files or JSON Lines files, on disk or behind a URL.

    Each file is a *shard*, and each sample is a dict. A sample from a tar has the key `"__key__"`, and the bytes of
    each of its files under the file's extension.

    The constructor indexes the shards that have no index yet. Remote, compressed and Parquet shards are read from
    unpacked copies in a cache, which the processes of a machine share.

    Args:
        source: A file, a folder, a glob such as `"data/*.tar"`, a brace pattern such as `"train-{000..099}.tar"`, an
            fsspec URL of any of these, or a list. A list or a brace pattern keeps its order. A folder or a glob is
            sorted as text, so `part-10` comes before `part-2`.
        transform: A function that turns a sample's dict into what `shards[i]` returns. Decode and augment here.
        window: How many shards a shuffling `Loader` draws samples from at a time. Raise it for sorted data.
        columns: The columns to read from Parquet files. The default is all of them.
        cache_dir: Where the cache is kept. The default is the temporary folder, which `TMPDIR` sets. Choose a local
            disk, and not a network drive or a RAM disk.
        cache_gb: The size of the cache in GB. The default is half of the room on its disk, up to 100.
        index_dir: The folder for the indexes. By default they are kept beside the shards, or in `~/.cache/treadle` if
            the shards' folder is read-only.
        storage_options: Options for the fsspec file system of a URL, such as credentials.

    Attributes:
        fingerprint: A string that identifies the shards by their content and order, so moving them does not change it.
            `Trainer` compares it on a resume.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        window: int = 16,
        columns: Sequence[str] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_gb: float | None = None,
        index_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_count("window", window, 1, _MAX_WINDOW)
        if cache_gb is not None:
            check_number("cache_gb", cache_gb, 1 / GB, GB)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform is {transform!r}, which is no function. Give several shards as one list.")
        columns = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        copier = Copier(Cache(cache_dir, None if cache_gb is None else round(cache_gb * GB)), columns)
        indexer = Indexer(copier, index_dir)
        with generators.forked():  # Clients of object storage draw their pauses from Python's generator.
            files = list_shards(source, storage_options or {})
            indexes = indexer.index_all(files)
        _check_columns(files, indexes, columns)

        self.transform = transform
        content = digest([(index.samples, index.digest) for index in indexes])
        self.fingerprint = f"shards of the content and order {content}"
        counts = [index.samples for index in indexes]
        self._starts = [0, *itertools.accumulate(counts)]
        if not len(self):
            raise ValueError(f"There are no samples in {files[0].name}{' or the other shards' * (len(files) > 1)}.")
        self._shards = OpenShards(files, indexes, indexer, copier, int(window))
        self._layout = Layout(self._shards, int(window), np.array(counts, dtype=np.int64))

    def __len__(self) -> int:
        """Return the number of samples in all the shards."""
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        """Return the sample at `index`, after `transform`.

        Raises:
            ValueError: If the sample is broken, or `transform` fails on it. The message names the shard and the sample.
        """
        shard, number = self._find(index)
        reader = self._shards.reader(shard)
        try:
            sample = reader.read(number)
            return sample if self.transform is None else self.transform(sample)
        except Exception as error:
            if not is_fault_of_sample(error):
                raise
            raise BadSample.at(f"{self._shards.files[shard].name}, {reader.place(number)},", error) from error

    def __iter__(self) -> Iterator[Any]:
        """Yield all the samples in order, fetching the next shard in the background."""
        with_samples = np.flatnonzero(self._layout.counts).tolist()
        try:
            for at, shard in enumerate(with_samples):
                self._shards.expect(self._shards.that_fit(with_samples[at : at + 2]))
                for index in range(self._starts[shard], self._starts[shard + 1]):
                    yield self[index]
        finally:
            self._shards.close()

    def locate(self, index: int) -> tuple[str, int]:
        """Return the path or URL of the shard that holds sample `index`, and the sample's number in it, from 0."""
        shard, number = self._find(index)
        return self._shards.files[shard].name, number

    def _find(self, index: int) -> tuple[int, int]:
        index, length = operator.index(index), self._starts[-1]
        if not -length <= index < length:
            raise IndexError(f"There is no sample {index}: the shards have {length}.")
        index %= length
        shard = bisect.bisect_right(self._starts, index) - 1
        return shard, index - self._starts[shard]


def _check_columns(files: Sequence[ShardFile], indexes: Sequence[Index], columns: Sequence[str] | None) -> None:
    if columns is None:
        return
    if files[0].format is not Format.PARQUET or not columns:
        raise ValueError(f"columns names some of a Parquet file's, but it is {columns} for {files[0].format} shards.")
    for file, index in zip(files, indexes, strict=True):
        if missing := [name for name in columns if name not in index.sizes]:
            raise ValueError(f"{file.name} has no column {missing[0]!r}. It has {', '.join(index.sizes)}.")
