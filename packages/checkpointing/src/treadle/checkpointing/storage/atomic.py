"""Files and folders that appear whole or not at all. This module does not import torch."""

import contextlib
import errno
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from treadle.checkpointing.storage.workspace import ALIVE, NEW, OLD, workspace

_ONLY_FROM_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# These libraries report a failed write only in words: safetensors with its errno, torch and NumPy without.
_SAFETENSORS_FAILURE = re.compile(r"while serializing.*\(os error (\d+)\)")
_SHORT_WRITE = re.compile(r"inline_container.*(unexpected pos|failed writing)|^\d+ requested and \d+ written")


@contextlib.contextmanager
def atomic_output(path: str | os.PathLike[str], *, replace_folder: bool = False) -> Iterator[Path]:
    """Write a file or a folder so that it appears completely or not at all. Use it in a `with` statement.

    The block gets a temporary path that does not exist yet. Write a file there, or make a folder and fill it. When
    the block ends, the result is flushed to disk and moved to `path`. If the block raises, `path` is left unchanged.
    Missing parent folders are made, an existing file is replaced, and the output's permissions follow the umask.

    The temporary path has the suffix of `path`, and lies in a hidden `*.partial` folder beside it. A killed process
    leaves that folder behind, and the next writer of `path` removes it: at once on the same machine, and on another
    machine after five minutes without a sign of life. If the kill interrupted the replacement of a folder, the next
    writer also puts the old folder back.

    Args:
        path: Where the output belongs. A symbolic link is followed.
        replace_folder: Allow replacing a folder that holds files, which deletes those files.

    Raises:
        FileExistsError: `path` is a folder that holds files, and `replace_folder` is not set.
        OSError: A write failed, here or in the block. The message names `path`.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise FileExistsError(f"{path} is a device or a pipe. Give the path of an ordinary file.")
    _refuse_full_folder(target, replace_folder)
    temporary, in_block = None, False
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with workspace(target) as own:
            _refuse_full_folder(target, replace_folder)  # Clearing may have put a folder back.
            temporary = own / NEW / f".{target.stem[:40]}.{secrets.token_hex(4)}.partial{Path(path).suffix}"
            in_block = True
            yield temporary
            in_block = False
            if not (own / ALIVE).exists():
                raise OSError(f"The unfinished files of {path} were removed while it was being written.")
            if not temporary.exists():
                raise FileNotFoundError(f"Nothing was written for {path}.")
            _finish_files(own / NEW)
            _refuse_full_folder(target, replace_folder)
            _move(temporary, target, own / OLD)
            fsync(target.parent)
    except Exception as error:
        if failure := _write_failure(error, os.fspath(path), temporary, may_be_a_read=in_block):
            raise failure from error
        raise


def fsync(path: Path) -> None:
    """Put a file's bytes, or a folder's list of names, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _refuse_full_folder(target: Path, replace_folder: bool) -> None:
    if not replace_folder and target.is_dir() and any(target.iterdir()):
        raise FileExistsError(f"{target} is a folder that already holds files. Choose another output, or remove it.")


def _finish_files(folder: Path) -> None:
    """Give all that is in `folder` the umask's permissions, which safetensors does not, and put it on disk."""
    allowed = stat.S_IMODE(folder.stat().st_mode)  # Asking for the umask would change it, for other threads too.
    for path in folder.rglob("*"):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            continue
        is_folder = stat.S_ISDIR(status.st_mode)
        mode = allowed if is_folder else allowed & (0o777 if status.st_mode & stat.S_IXUSR else 0o666)
        if mode != stat.S_IMODE(status.st_mode) and (is_folder or status.st_nlink == 1):
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                path.chmod(mode)
        fsync(path)


def _move(temporary: Path, target: Path, old: Path) -> None:
    if temporary.is_dir() != target.is_dir() and target.exists():
        found, made = ("folder", "file") if target.is_dir() else ("file", "folder")
        raise FileExistsError(f"{target} is a {found}, but the output is a {made}. Choose another output.")
    for companion in set(temporary.parent.iterdir()) - {temporary}:  # Such as the external data of an ONNX file.
        companion.replace(target.with_name(companion.name))
    if target.is_dir() and any(target.iterdir()):
        target.rename(old)  # A rename cannot replace a folder that holds files, so the old one steps aside first.
    temporary.replace(target)


def _write_failure(error: Exception, path: str, temporary: Path | None, *, may_be_a_read: bool) -> OSError | None:
    """Return an error that names `path` if `error` is a failure to write it. The block may have failed otherwise."""
    if type(error) is RuntimeError and isinstance(error.__context__, OSError) and _SHORT_WRITE.search(str(error)):
        error = error.__context__  # torch tries to end its archive after a failed write, and that error hides it.
    text, number = str(error), getattr(error, "errno", None)
    is_ours = temporary is not None and temporary.parent.parent.name in text
    if match := _SAFETENSORS_FAILURE.search(text):
        number = int(match[1])
        message = f"Cannot write {path}: {os.strerror(number)}."
    elif _SHORT_WRITE.search(text):
        message = f"Cannot write {path}: only a part of it was written. Is the disk full?"
    elif not isinstance(error, OSError):
        return None
    elif error.strerror and (number in _ONLY_FROM_WRITES or is_ours or not may_be_a_read):
        message = f"Cannot write {path}: {error.strerror}."
    elif is_ours:  # From an `atomic_output` inside this one, for instance.
        message = text.replace(str(temporary), path)
    else:
        return None
    is_built_in = isinstance(error, OSError) and type(error).__module__ == "builtins"
    failure = cast("type[OSError]", type(error) if is_built_in else OSError)(message)
    failure.errno = number
    return failure
