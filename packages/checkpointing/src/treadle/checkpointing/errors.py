"""What can go wrong with a checkpoint. Every message is one line that names the cause."""

import contextlib
import errno
import os
from collections.abc import Iterator


class CheckpointError(OSError):
    """A checkpoint could not be written, found or used. This is the base class of the package's own errors."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint is missing, is truncated, or does not match its checksum."""


class NewerFormatError(CheckpointError):
    """The files are intact, but a later release wrote them in a format that this one cannot read."""


class FolderInUseError(CheckpointError):
    """Another running job, or another open `Checkpointer` in this process, is writing to the same folder."""


class MixedStateError(CheckpointError):
    """A load failed, and so did putting the former state back."""


class CheckpointWarning(UserWarning):
    """Warns of a problem that does not stop a save or a load, such as a damaged checkpoint that was skipped."""


class UnstorableError(TypeError, ValueError):
    """The state holds a value that only pickle could store."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the CPU's memory ran out. torch and safetensors say so only in words."""
    in_words = "can't allocate memory" in str(error) or os.strerror(errno.ENOMEM) in str(error)
    return in_words or isinstance(error, MemoryError)


@contextlib.contextmanager
def reading_into_memory(path: object) -> Iterator[None]:
    """Turn running out of memory into a `MemoryError` that names what was being read."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(f"There is not enough memory to read {path}.") from error
        raise
