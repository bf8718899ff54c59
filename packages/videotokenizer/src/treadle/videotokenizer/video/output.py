"""Opening an output file that appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
from av.container import OutputContainer

from treadle.checkpointing import atomic_output

_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}


def video_format(path: Path) -> str:
    try:
        return _FORMATS[path.suffix.lower()]
    except KeyError:
        raise ValueError(f"Cannot write a video as {path.name}. End its name with {', '.join(_FORMATS)}.") from None


@contextmanager
def open_output(path: Path, format_name: str) -> Iterator[OutputContainer]:
    options = {"movflags": "+faststart"} if format_name in ("mp4", "mov") else {}
    with atomic_output(path) as temporary:
        output = av.open(str(temporary.absolute()), "w", format=format_name, container_options=options)
        try:
            yield output
            output.close()
        except av.FFmpegError as error:
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        finally:
            with suppress(av.FFmpegError):  # After a failure, the first error is the one to report.
                output.close()
