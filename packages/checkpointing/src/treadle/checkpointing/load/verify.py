"""One stored checkpoint, read with every byte checked. This module does not import torch."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import xxhash

from treadle.checkpointing.errors import DamagedCheckpointError
from treadle.checkpointing.format.manifest import MANIFEST, Manifest, Part, checksum
from treadle.checkpointing.format.names import NAME, is_published
from treadle.checkpointing.storage.local import Storage

PIECE_BYTES = 1 << 20  # Small enough to be hashed while it is still in the processor's cache.
_TASK_BYTES = 1 << 25
_THREADS = min(8, os.cpu_count() or 1)


class Span(NamedTuple):
    """Bytes of a tensor file with their checksum. `into` is where to put them; None only checks them."""

    file: str
    start: int
    stop: int
    xxh3: str
    into: memoryview | None = None


class StoredCheckpoint:
    """Reads the manifest on construction, and all else on request: on several threads, if `parallel`."""

    def __init__(self, storage: Storage, name: str, *, parallel: bool = True) -> None:
        self._parallel = parallel
        self.storage, self.name, self.path = storage, name, storage.locate(name)
        self.manifest = Manifest.from_bytes(self._read(MANIFEST), self._where(MANIFEST))
        if (match := NAME.fullmatch(name)) and int(match[2]) != self.manifest.step:
            raise DamagedCheckpointError(f"{self._where(MANIFEST)} belongs to step {self.manifest.step}")
        self._sizes = storage.sizes(name) or {}

    def check_sizes(self, expected: dict[str, int]) -> None:
        for file, size in expected.items():
            if file not in self._sizes:
                raise DamagedCheckpointError(f"{self._where(file)} is missing")
            if self._sizes[file] != size:
                raise DamagedCheckpointError(f"{self._where(file)} has {self._sizes[file]} bytes, not {size}")

    def index(self, part: Part) -> dict[str, Any]:
        self.check_sizes(part.sizes())
        data = self._read(part.index)
        if checksum(data) != part.index_xxh3:
            raise DamagedCheckpointError(f"{self._where(part.index)} does not match its checksum")
        index: dict[str, Any] = json.loads(data)
        return index

    def read(self, spans: Iterable[Span]) -> None:
        """Read and check spans. Threads help, since reading and hashing both release the GIL."""
        runs = list(_runs(spans))
        if not self._parallel or sum(run[-1].stop - run[0].start for run in runs) <= _TASK_BYTES:
            for run in runs:
                self._read_run(run)
            return
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="checkpoint-read")
        try:
            list(pool.map(self._read_run, runs))
        finally:
            pool.shutdown(cancel_futures=True)

    def problems(self) -> list[str]:
        """Check every byte, and return one message for each damaged part."""
        problems = []
        for entry in self.manifest.entries.values():
            for part in entry.parts:
                try:
                    index = self.index(part)
                    if part.tensors:
                        rows = (index["header"], *index["tensors"].values())
                        self.read(Span(part.tensors, row["start"], row["stop"], row["xxh3"]) for row in rows)
                except DamagedCheckpointError as error:
                    problems.append(str(error))
        return problems

    def _read_run(self, run: list[Span]) -> None:
        file = run[0].file
        scratch = memoryview(bytearray(min(PIECE_BYTES, run[-1].stop - run[0].start)))
        try:
            with self.storage.read_range(f"{self.name}/{file}", run[0].start, run[-1].stop) as source:
                for span in run:
                    hasher, done, size = xxhash.xxh3_64(), 0, span.stop - span.start
                    while done < size:
                        piece = scratch[: size - done] if span.into is None else span.into[done : done + PIECE_BYTES]
                        if not (count := source.readinto(piece)):
                            raise DamagedCheckpointError(f"{self._where(file)} is cut short")
                        hasher.update(piece[:count])
                        done += count
                    if hasher.hexdigest() != span.xxh3:
                        raise DamagedCheckpointError(
                            f"{self._where(file)} does not match its checksum in bytes {span.start} to {span.stop}"
                        )
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{self._where(file)} is missing") from None

    def _read(self, file: str) -> bytes:
        try:
            return self.storage.read(f"{self.name}/{file}")
        except (FileNotFoundError, IsADirectoryError):
            raise DamagedCheckpointError(f"{self._where(file)} is missing") from None

    def _where(self, file: str) -> str:
        return f"{self.path}/{file}"


def watch(storage: Storage, name: str) -> Callable[[], bool]:
    """Return a test of whether a writer has since pruned or replaced the checkpoint, which looks like damage."""

    def manifest() -> bytes | None:
        try:
            return storage.read(f"{name}/{MANIFEST}")
        except (FileNotFoundError, IsADirectoryError):
            return None

    before = manifest()
    return lambda: manifest() != before or not is_published(storage, name)


def _runs(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Group spans that lie end to end in one file."""
    run: list[Span] = []
    for span in sorted(spans, key=lambda span: span[:3]):
        if run and (span.file != run[0].file or span.start != run[-1].stop or span.stop - run[0].start > _TASK_BYTES):
            yield run
            run = []
        run.append(span)
    if run:
        yield run
