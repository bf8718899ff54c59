"""Files and folders that appear whole or not at all. This module does not import torch."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_output(path: str | os.PathLike[str], *, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and move what the block made there to `path` once it is on disk.

    The temporary path is a hidden sibling of `path` with the same suffix. It does not exist yet: write a
    file there, or make a folder and fill it. If the block raises, `path` is left as it was. Missing parent
    folders are made, and an existing file is replaced.

    Args:
        path: Where the output belongs. A symbolic link is followed.
        replace_folder: Allow a folder that holds files to be replaced, which deletes them.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise FileExistsError(f"{path} is a device or a pipe. Give the path of an ordinary file.")
    _refuse_full_folder(target, replace_folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.stem[:40]}.{secrets.token_hex(4)}.partial{Path(path).suffix}")
    try:
        yield temporary
        if not temporary.exists():
            raise FileNotFoundError(f"Nothing was written for {path}.")
        for inner in temporary.rglob("*"):
            fsync(inner)
        fsync(temporary)
        _refuse_full_folder(target, replace_folder)
        _move(temporary, target)
        fsync(target.parent)
    finally:
        _discard(temporary)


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


def _move(temporary: Path, target: Path) -> None:
    if temporary.is_dir() != target.is_dir() and target.exists():
        found, made = ("folder", "file") if target.is_dir() else ("file", "folder")
        raise FileExistsError(f"{target} is a {found}, but the output is a {made}. Choose another output.")
    if not (target.is_dir() and any(target.iterdir())):
        temporary.replace(target)
        return
    # A rename cannot replace a folder that holds files, so the old one steps aside first.
    old = target.rename(temporary.with_name(temporary.name + ".old"))
    try:
        temporary.rename(target)
    except OSError:
        old.rename(target)
        raise
    _discard(old)


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
