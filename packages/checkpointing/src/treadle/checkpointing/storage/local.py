"""The few file operations that checkpoints need, on a file system or on object storage."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from treadle.checkpointing.errors import CheckpointError
from treadle.checkpointing.storage.atomic import flush

Location = str | os.PathLike[str]
Bytes = bytes | memoryview
_REMOTE_READ_BYTES = 1 << 24
_WRITEBACK_BYTES = 1 << 23
_EXTRAS = {"s3": "s3", "s3a": "s3"}


class Source(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


class LocalStorage:
    """A folder on a POSIX file system, where renames are atomic and fsync makes data durable."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def locate(self, name: str = "") -> str:
        return str(self.root / name)

    def folders(self) -> list[str]:
        try:
            with os.scandir(self.root) as found:
                return [item.name for item in found if item.is_dir() or _dangles(Path(item))]
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int] | None:
        """The size of everything directly inside `folder`, or None if there is no such folder."""
        sizes = {}
        try:
            with os.scandir(self.root / folder) as found:
                for item in found:
                    try:
                        sizes[item.name] = item.stat().st_size
                    except FileNotFoundError:  # Just removed, or a dangling link.
                        sizes[item.name] = -1
        except (FileNotFoundError, NotADirectoryError):
            return {} if _dangles(self.root / folder) else None
        return sizes

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    @contextlib.contextmanager
    def read_range(self, name: str, start: int, stop: int) -> Iterator[Source]:
        with (self.root / name).open("rb") as file:
            file.seek(start)
            yield file

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        """Write a file, and return once its bytes are durable."""
        with (self.root / name).open("wb") as file:
            written = sent = 0
            for piece in pieces:
                written += file.write(piece)
                if written - sent >= _WRITEBACK_BYTES and sys.platform == "linux":
                    # On dirty pages this advice starts the disk at once, where fsync would start it only at the end.
                    os.posix_fadvise(file.fileno(), sent, written - sent, os.POSIX_FADV_DONTNEED)
                    sent = written
            file.flush()
            os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def make_folder(self, name: str = "") -> None:
        path = self.root / name
        missing = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            flush(folder.parent)

    def rename(self, old: str, new: str) -> None:
        (self.root / old).replace(self.root / new)
        flush((self.root / new).parent)

    def flush(self, folder: str) -> None:
        flush(self.root / folder)


def _dangles(path: Path) -> bool:
    """A link to nothing counts as an empty folder, so that a checkpoint on a missing disk is damaged, not absent."""
    return path.is_symlink() and not path.exists()


class RemoteStorage:
    """A prefix in an fsspec file system. An object appears whole and durable, but nothing can be renamed."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url.rstrip("/")
        try:
            import fsspec  # type: ignore[import-untyped]

            # A cached listing would hide what other ranks and jobs have written. SFTP keeps none, and passes
            # every option on to its SSH client, which would refuse this one.
            uncached = {} if url.startswith(("sftp://", "ssh://")) else {"use_listings_cache": False}
            self._fs, root = fsspec.url_to_fs(self._url, **{**uncached, **options})
        except ImportError as error:
            extra = _EXTRAS.get(url.partition("://")[0], "remote")
            raise CheckpointError(f"{url} needs `pip install treadle-checkpointing[{extra}]`: {error}") from error
        self._root = root.rstrip("/")

    def locate(self, name: str = "") -> str:
        return f"{self._url}/{name}".rstrip("/")

    def folders(self) -> list[str]:
        return [name for name, info in self._list("").items() if info["type"] == "directory"]

    def sizes(self, folder: str) -> dict[str, int] | None:
        return {name: info["size"] for name, info in self._list(folder).items()} or None

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        with self._path(name) as path:
            data: bytes = self._fs.cat_file(path, start=start, end=stop)
            return data

    @contextlib.contextmanager
    def read_range(self, name: str, start: int, stop: int) -> Iterator[Source]:
        yield _RemoteRange(self, name, start, stop)

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        with self._path(name) as path, self._fs.open(path, "wb") as file:
            for piece in pieces:
                file.write(piece)

    def put(self, name: str, data: bytes) -> None:
        """Write a small object in one request, so that a failure cannot leave a part of it."""
        with self._path(name) as path:
            self._fs.pipe_file(path, data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._path(name) as path:
            self._fs.rm_file(path)

    def copy(self, old: str, new: str) -> None:
        with self._path(old) as path:
            self._fs.copy(path, f"{self._root}/{new}", recursive=self._fs.isdir(path))

    def make_folder(self, name: str = "") -> None:
        # Some fsspec file systems, such as SFTP, have real folders. On S3 this would try to make a bucket.
        if self._url.partition("://")[0] not in ("s3", "s3a", "gs", "gcs"):
            with self._path(name) as path:
                self._fs.makedirs(path, exist_ok=True)

    def flush(self, folder: str) -> None:
        """Nothing to do: an object is durable once it is written."""

    def _list(self, folder: str) -> dict[str, Any]:
        try:
            with self._path(folder) as path:
                found = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        named = ((info["name"].rstrip("/"), info) for info in found)
        return {name.rpartition("/")[2]: info for name, info in named if name != path}

    @contextlib.contextmanager
    def _path(self, name: str) -> Iterator[str]:
        """Yield the full path, and turn each client library's own exceptions into OSError."""
        try:
            yield f"{self._root}/{name}".rstrip("/")
        except FileNotFoundError:
            raise
        except Exception as error:
            raise CheckpointError(f"{self.locate(name)}: {error}") from error


class _RemoteRange:
    """Reads a byte range in large requests, so that many small tensors cost one."""

    def __init__(self, storage: RemoteStorage, name: str, start: int, stop: int) -> None:
        self._storage, self._name, self._next, self._stop = storage, name, start, stop
        self._ready = memoryview(b"")

    def readinto(self, buffer: memoryview, /) -> int:
        if not self._ready and self._next < self._stop:
            stop = min(self._stop, self._next + _REMOTE_READ_BYTES)
            self._ready, self._next = memoryview(self._storage.read(self._name, self._next, stop)), stop
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


Storage = LocalStorage | RemoteStorage


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    text = os.fspath(location).removeprefix("file://")
    if "://" in text:
        return RemoteStorage(text, options or {})
    if text.startswith(("s3:/", "gs:/")):
        raise ValueError(f"{text} has lost a slash. Give a URL as a str, not a Path.")
    return LocalStorage(Path(text).expanduser().absolute())
