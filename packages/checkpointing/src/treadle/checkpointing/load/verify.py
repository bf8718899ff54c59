"""Reading one checkpoint's files, with every byte checked. This module does not import torch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import xxhash

from treadle.checkpointing.errors import CheckpointError, DamagedCheckpointError
from treadle.checkpointing.format.manifest import CHUNK_BYTES, ManifestPart, checksum
from treadle.checkpointing.format.names import MANIFEST
from treadle.checkpointing.storage.base import Storage

_TASK_BYTES = 1 << 25
_THREADS = min(8, os.cpu_count() or 1)


class ByteRange(NamedTuple):
    """Some bytes of a tensor file, with their checksum. They are read to `into`, or only checked if that is None."""

    file: str
    start: int
    stop: int
    xxh3: str
    into: memoryview | None = None


def byte_range(file: str, row: dict[str, Any], into: memoryview | None = None) -> ByteRange:
    """Return the bytes that a row of an index describes: the header of `file`, or one of its tensors."""
    return ByteRange(file, row["start"], row["stop"], row["xxh3"], into)


class CheckpointReader:
    """Reads one checkpoint's files, and raises `DamagedCheckpointError` where they differ from what was written.

    It reads the manifest at once and all else on request, on several threads if `parallel`.
    """

    def __init__(self, storage: Storage, name: str, *, parallel: bool = True) -> None:
        self._storage, self._name, self._parallel = storage, name, parallel
        self.path = storage.locate(name)
        self.manifest = storage.read_manifest(name)
        self._sizes = storage.sizes(name) or {}

    def check_sizes(self, expected: dict[str, int]) -> None:
        for file, size in expected.items():
            if file not in self._sizes:
                raise self._damage(file, "is missing")
            if self._sizes[file] != size:
                raise self._damage(file, f"has {self._sizes[file]} bytes, not {size}")

    def read_index(self, part: ManifestPart) -> dict[str, Any]:
        self.check_sizes(part.sizes())
        try:
            data = self._storage.read(f"{self._name}/{part.index_file}")
        except (FileNotFoundError, IsADirectoryError):
            raise self._damage(part.index_file, "is missing") from None
        if checksum(data) != part.index_xxh3:
            raise self._damage(part.index_file, "does not match its checksum")
        index: dict[str, Any] = json.loads(data)
        return index

    def read_ranges(self, ranges: Iterable[ByteRange]) -> None:
        """Read and check byte ranges. Threads help, since reading and hashing both release the GIL."""
        tasks = list(_group_adjacent(ranges))
        if not self._parallel or sum(task[-1].stop - task[0].start for task in tasks) <= _TASK_BYTES:
            for task in tasks:
                self._read_adjacent(task)
            return
        with ThreadPoolExecutor(_THREADS, thread_name_prefix="checkpoint-read") as pool:
            list(pool.map(self._read_adjacent, tasks))  # At the first error, `map` cancels the tasks not yet begun.

    def problems(self) -> list[str]:
        """Check every byte, and return one message for each damaged part."""
        problems = []
        for entry in self.manifest.entries.values():
            for part in entry.parts:
                try:
                    index = self.read_index(part)
                    if part.tensor_file:
                        rows = (index["header"], *index["tensors"].values())
                        self.read_ranges(byte_range(part.tensor_file, row) for row in rows)
                except DamagedCheckpointError as error:
                    problems.append(str(error))
        return problems

    def missing_entry(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.path} has no entry {name!r}. It has: {', '.join(self.manifest.entries)}.")

    def _read_adjacent(self, ranges: list[ByteRange]) -> None:
        file, first, last = ranges[0].file, ranges[0].start, ranges[-1].stop
        scratch = memoryview(bytearray(min(CHUNK_BYTES, last - first)))
        try:
            with self._storage.open_range(f"{self._name}/{file}", first, last) as stream:
                for _, start, stop, expected, into in ranges:
                    hasher, done, size = xxhash.xxh3_64(), 0, stop - start
                    while done < size:
                        chunk = scratch[: size - done] if into is None else into[done : done + CHUNK_BYTES]
                        if not (count := stream.readinto(chunk)):
                            raise self._damage(file, "is cut short")
                        hasher.update(chunk[:count])
                        done += count
                    if hasher.hexdigest() != expected:
                        raise self._damage(file, f"does not match its checksum in bytes {start} to {stop}")
        except FileNotFoundError:
            raise self._damage(file, "is missing") from None

    def _damage(self, file: str, problem: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.path}/{file} {problem}")


def _group_adjacent(ranges: Iterable[ByteRange]) -> Iterator[list[ByteRange]]:
    """Yield groups of ranges that lie end to end in one file, each small enough to be one thread's task."""
    group: list[ByteRange] = []
    for each in sorted(ranges, key=lambda each: each[:3]):
        follows = group and each.file == group[0].file and each.start == group[-1].stop
        if group and (not follows or each.stop - group[0].start > _TASK_BYTES):
            yield group
            group = []
        group.append(each)
    if group:
        yield group


def watch(storage: Storage, name: str) -> Callable[[], bool]:
    """Return a function that says whether a writer has since pruned or replaced a checkpoint, which mimics damage."""

    def manifest() -> bytes | None:
        try:
            return storage.read(f"{name}/{MANIFEST}")
        except (FileNotFoundError, IsADirectoryError):
            return None

    before = manifest()
    return lambda: manifest() != before or not storage.is_published(name)
