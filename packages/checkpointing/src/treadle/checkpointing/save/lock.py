"""One writer per folder.

The file `.lock` names its holder, who rewrites it every few seconds. On one machine, the kernel's `flock` says
at once whether that holder lives. Across machines, where `flock` may be local or missing, a newcomer watches the
file and takes over if it stops changing. A holder that was only paused finds out before it next changes anything.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import json
import os
import secrets
import socket
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from treadle.checkpointing.errors import FolderInUseError
from treadle.checkpointing.storage.local import LocalStorage, Storage

LOCK = ".lock"
BEAT_S = 2.0
LEASE_S = 15.0
_CLOCK_SKEW_S = 300.0  # A record older than this is stale whatever the two clocks say.
_RECORD_BYTES = 1024
_locks: weakref.WeakSet[FolderLock] = weakref.WeakSet()


class FolderLock:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._token: str | None = None
        self._descriptor: int | None = None
        self._stop = threading.Event()
        self._mutex = threading.RLock()
        _locks.add(self)

    @property
    def held(self) -> bool:
        return self._token is not None

    def acquire(self) -> None:
        self._storage.make_folder()
        if self._read().get("pid") == os.getpid():
            gc.collect()  # A Checkpointer that was dropped without `close` lets go when it is collected.
        try:
            locked = self._flock()
            holder = self._read()
            if self._lives(holder, locked):
                raise self._refusal(holder)
            if locked is False:  # A file server still honours the lock of a machine that is gone.
                self._storage.remove(LOCK)
            if holder and self._flock() is False:  # The holder, too, may have removed the file while it was watched.
                raise self._refusal(self._read())
            token = secrets.token_hex(8)
            self._write(token)
        except BaseException:
            self._close()
            raise
        self._token, self._stop = token, threading.Event()
        threading.Thread(target=self._beat, args=(token, self._stop), name="checkpoint-lock", daemon=True).start()

    def check(self) -> None:
        """Raise, and stop holding, if the lock has passed to another job."""
        with self._mutex:
            holder = self._read()
            if self._token is not None and holder.get("token") == self._token:
                return
            self.release()
        if holder:
            raise self._refusal(holder)
        raise FolderInUseError(f"{self._storage.locate(LOCK)} was removed while this job was writing there.")

    def release(self) -> None:
        self._stop.set()
        with self._mutex:
            token, self._token = self._token, None
            with contextlib.suppress(OSError):  # A lock that is left behind clears itself.
                if token is not None and self._read().get("token") == token:
                    self._storage.remove(LOCK)
            self._close()

    def _lives(self, holder: dict[str, Any], locked: bool | None) -> bool:
        me = _identity()
        if not holder or (locked is not None and holder.get("machine") == me["machine"]):
            return locked is False
        if (holder.get("machine"), holder.get("pids")) == (me["machine"], me["pids"]) and _is_gone(holder["pid"]):
            return False
        if time.time() - holder.get("time", 0) > _CLOCK_SKEW_S:
            return False
        deadline = time.monotonic() + LEASE_S
        while time.monotonic() < deadline:
            time.sleep(BEAT_S / 8)
            if (now := self._read()) != holder:
                return bool(now)
        return False

    def _flock(self) -> bool | None:
        """Try for the kernel's lock. None means that this storage has no such thing."""
        if not isinstance(self._storage, LocalStorage):
            return None
        path = self._storage.root / LOCK
        while True:
            self._close()
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                return None
            with contextlib.suppress(FileNotFoundError):  # The last holder may have removed it meanwhile.
                if os.path.samestat(os.fstat(self._descriptor), path.stat()):
                    return True

    def _beat(self, token: str, stop: threading.Event) -> None:
        while not stop.wait(BEAT_S):
            with self._mutex, contextlib.suppress(OSError):
                if self._token == token and self._read().get("token") == token:
                    self._write(token)

    def _read(self) -> dict[str, Any]:
        try:
            record = json.loads(self._storage.read(LOCK))
        except (FileNotFoundError, ValueError):
            return {}
        return record if isinstance(record, dict) else {}

    def _write(self, token: str) -> None:
        # In place and at a fixed size: it needs no new space on a full disk, and is never seen empty.
        data = json.dumps({**_identity(), "token": token, "time": time.time()}).encode().ljust(_RECORD_BYTES)
        if isinstance(self._storage, LocalStorage):
            with (self._storage.root / LOCK).open("r+b") as file:
                file.write(data)
        else:
            self._storage.put(LOCK, data)

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _refusal(self, holder: dict[str, Any]) -> FolderInUseError:
        who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
        return FolderInUseError(
            f"Another job{who} is writing checkpoints to {self._storage.locate()}. Stop it, or use another folder."
        )

    def _disown(self) -> None:
        self._token, self._mutex, self._stop = None, threading.RLock(), threading.Event()
        self._close()


def _identity() -> dict[str, Any]:
    """`machine` names the running kernel, which containers share; `pids` the namespace in which `pid` counts."""
    host = socket.gethostname()
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pids = str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        machine, pids = host, ""
    return {"host": host, "machine": machine, "pids": pids, "pid": os.getpid()}


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _after_fork() -> None:
    """A forked loader worker must not keep the lock alive after the job is killed, nor release it."""
    for lock in _locks:
        lock._disown()


os.register_at_fork(after_in_child=_after_fork)
