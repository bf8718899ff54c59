"""What can go wrong with a checkpoint. Every message is one line that names the cause."""


class CheckpointError(OSError):
    """A checkpoint could not be written, found or used."""


class DamagedCheckpointError(CheckpointError):
    """A stored file is missing, cut short, or does not match its checksum."""


class NewerFormatError(CheckpointError):
    """The files are intact, but a later release wrote them in a format that this one cannot read."""


class FolderInUseError(CheckpointError):
    """Another live job writes to the same folder."""


class CheckpointWarning(UserWarning):
    """Something was passed over: a damaged checkpoint, or state that does not fit this run."""


class UnstorableError(TypeError, ValueError):
    """The state holds a value that only pickle could store."""
