"""The hidden folder in which `atomic_output` has an output made, and the clearing of those that killed writers left.

.clip.1f0c9a52.partial/          named after the output, so that it is found without listing its neighbours
  MACHINE-NAMESPACE-PID-RANDOM/  the workspace of one writer
    alive                        the writer holds flock on this, and touches it as a heartbeat
    new/                         the output so far, and any temporary files that a library makes beside it
    old/                         the folder being replaced, for the instant between two renames
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from treadle.checkpointing.storage.process import identity, is_gone

ALIVE, NEW, OLD = "alive", "new", "old"
HEARTBEAT_S = 5.0
LEASE_S = 300.0  # Long, since a library may hold the GIL, and so stop the heartbeat, for the whole of a large write.
_WORKSPACE = re.compile(r"([0-9a-f]{8})-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}")


@contextlib.contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """Yield a new workspace for `target`, having cleared those of dead writers. Leaving clears this one."""
    me = identity()
    name = f"{_digest(me['machine'])}-{_digest(me['pids'])}-{me['pid']}-{secrets.token_hex(4)}"
    own = target.with_name(f".{target.stem[:40]}.{_digest(target.name)}.partial") / name
    if not os.access(own.parent, os.W_OK) and own.parent.exists():  # Another user's, on a shared disk.
        own = own.parent.with_suffix(f".{os.getuid()}.partial") / name
    try:
        _make(own)
        with _alive(own / ALIVE):
            _clear_dead(own, target)
            yield own
            _clear_dead(own, target)  # A lease may have run out in the meantime.
    finally:
        _clear(own, target)
        with contextlib.suppress(OSError):  # Another writer is still at work there.
            own.parent.rmdir()


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _make(own: Path) -> None:
    for _ in range(100):  # Each writer that finishes removes the folder that all share, if it is empty just then.
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            own.parent.mkdir()
        with contextlib.suppress(FileNotFoundError):
            own.mkdir()
            break
    (own / NEW).mkdir()


@contextlib.contextmanager
def _alive(path: Path) -> Iterator[None]:
    def heartbeat() -> None:
        while not stop.wait(HEARTBEAT_S):
            with contextlib.suppress(OSError):
                os.utime(path)

    stop = threading.Event()
    with path.open("wb") as file:
        with contextlib.suppress(OSError):  # Some file systems have no flock.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(1)  # Only a file that is not empty is known to have been locked.
        thread = threading.Thread(target=heartbeat, name="output-heartbeat", daemon=True)
        try:
            with contextlib.suppress(RuntimeError):  # Python may start no thread while it shuts down.
                thread.start()
            yield
        finally:
            stop.set()
            if thread.is_alive():
                thread.join()


def _clear_dead(own: Path, target: Path) -> None:
    for other in own.parent.iterdir():
        with contextlib.suppress(OSError):  # It has just finished, or is not this user's to clear.
            if other != own and _is_dead(other, own):
                _clear(other, target)


def _is_dead(other: Path, own: Path) -> bool:
    """Ask the kernel if the writer ran on this machine, and otherwise go by its heartbeat."""
    if not (match := _WORKSPACE.fullmatch(other.name)):
        return False
    machine, namespace = own.name.split("-")[:2]
    sees_process = (match[1], match[2]) == (machine, namespace)
    if sees_process and is_gone(int(match[3])):
        return True
    last_beat = other.stat().st_mtime
    with contextlib.suppress(OSError), (other / ALIVE).open("rb") as file:
        status = os.fstat(file.fileno())
        last_beat = status.st_mtime
        if match[1] == machine and status.st_size:  # On a shared disk, flock may not reach other machines.
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True
    # Both times are the file system's, so the machines' clocks need not agree.
    return not sees_process and (own / ALIVE).stat().st_mtime - last_beat > LEASE_S


def _clear(folder: Path, target: Path) -> None:
    """Delete a workspace. If its writer stopped between the two renames, put back the folder that it was replacing."""
    with contextlib.suppress(OSError):  # If that fails, the workspace has the only copy, and stays.
        (folder / ALIVE).unlink(missing_ok=True)  # From here on, a writer that was only paused cannot publish.
        was_cut = (folder / OLD).is_dir() and any((folder / NEW).glob(".*"))
        if was_cut and not target.is_file() and not (target.is_dir() and any(target.iterdir())):
            (folder / OLD).replace(target)
        shutil.rmtree(folder / OLD, ignore_errors=True)  # This goes first, so that half of it is never put back.
        shutil.rmtree(folder, ignore_errors=True)
