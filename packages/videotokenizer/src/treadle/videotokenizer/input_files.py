"""Recognising an input file from one run to the next, and printing its name. An input may be a folder of frames."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from treadle.videotokenizer.video.files import frame_files

_BLOCK_BYTES = 1 << 16
_BLOCKS = 16


def printable(text: object) -> str:
    r"""Return a name or a message as valid Unicode. A file name's byte that is not UTF-8 becomes `\xe9`."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def digest_of(parts: Iterable[object]) -> str:
    """Return a short hash of some numbers and strings."""
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:32]


def stamp(path: Path) -> str:
    """Return a hash of a file's size and times, without reading it. While that stays the same, so does the content.

    The modification time alone would not do, as archives and `cp -p` set it. Only the system sets the change time.
    """
    statuses = (file.stat() for file in ([path, *frame_files(path)] if path.is_dir() else [path]))
    return digest_of((status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses)


def content_digest(path: Path, *, whole: bool) -> str:
    """Return a hash of a file's bytes, which survives moving, copying and touching it.

    Without `whole`, a file of over 1 MiB is known by its size and by 16 blocks spread from its start to its end.
    """
    if path.is_dir():
        return digest_of((file.name, content_digest(file, whole=whole)) for file in frame_files(path))
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if whole or size <= _BLOCKS * _BLOCK_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
        digest = hashlib.sha256(f"{size}:".encode())
        for block in range(_BLOCKS):
            file.seek(block * (size - _BLOCK_BYTES) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
        return digest.hexdigest()[:32]
