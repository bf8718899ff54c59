"""The two halves of a save: the copy on the caller's thread, and the write on a thread of its own."""

from __future__ import annotations

import contextlib
import math
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from torch import nn
from torch.optim import Optimizer

from treadle.checkpointing.errors import (
    CheckpointError,
    DamagedCheckpointError,
    FolderInUseError,
    NewerFormatError,
    UnstorableError,
)
from treadle.checkpointing.format.codec import Encoder
from treadle.checkpointing.format.manifest import Manifest, Part, StoredEntry, checksum
from treadle.checkpointing.format.names import folder_name, published_steps
from treadle.checkpointing.load.verify import StoredCheckpoint
from treadle.checkpointing.ranks import Ranks
from treadle.checkpointing.save.lock import FolderLock
from treadle.checkpointing.save.retention import Retention
from treadle.checkpointing.save.staging import Buffer, StagedPart
from treadle.checkpointing.state.entry import Entry
from treadle.checkpointing.storage import journal as publishing
from treadle.checkpointing.storage.local import Storage

_PLAIN_NAME = re.compile(r"(?!manifest$)[a-z0-9_][a-z0-9_-]{0,39}(\.(?!v\d|rank\d)[a-z0-9_-]{1,40}){0,3}")


@dataclass
class Job:
    """One checkpoint or snapshot on its way to storage."""

    kind: str
    step: int
    metrics: dict[str, float]
    retention: Retention
    parts: list[StagedPart] = field(default_factory=list)
    per_rank: dict[str, bool] = field(default_factory=dict)
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None
    warning: str | None = None
    announced: bool = False
    owner: object = None  # Kept alive during the write, since collecting a checkpointer releases its lock.

    @property
    def name(self) -> str:
        return folder_name(self.kind, self.step)


def stage(
    job: Job, entries: Sequence[Entry], states: Mapping[str, Any], buffers: dict[str, Buffer], ranks: Ranks
) -> dict[str, Any]:
    """Copy what this rank writes into `buffers`, and return a summary for `check_agreement`."""
    live = {entry.name: entry for entry in entries}
    encoders = {name: Encoder(name, state) for name, state in states.items()}
    for name in buffers.keys() - encoders.keys():
        del buffers[name]
    summary = {}
    for name, encoder in encoders.items():
        per_rank = job.per_rank[name] = name in live and live[name].per_rank
        if per_rank and encoder.sharded:
            raise UnstorableError(f"Cannot store {name!r} per rank: it holds DTensors, which are stored by shard.")
        writes_tree = per_rank or ranks.rank == 0
        pieces = {key: piece for key, piece in encoder.pieces.items() if writes_tree or piece.offset is not None}
        offsets = {key: piece.offset for key, piece in pieces.items() if piece.offset is not None}
        if pieces:
            buffers.setdefault(name, Buffer()).fill(pieces)
        if pieces or writes_tree:
            stem = _stem(name) + (f".rank{ranks.rank}" if ranks.size > 1 and (per_rank or encoder.sharded) else "")
            index = {"tree": encoder.tree} if writes_tree else {}
            job.parts.append(StagedPart(name, stem, index, buffers[name] if pieces else None, offsets))
        # Rank 0 speaks for all, so the others must at least hold tensors of the same names and shapes.
        alike = ranks.size > 1 and name in live and isinstance(live[name].target, nn.Module | Optimizer)
        keys = encoder.shapes if alike and not per_rank else encoder.sharded
        summary[name] = {
            "layout": [per_rank, checksum(repr(sorted((key, encoder.shapes[key]) for key in keys)).encode())],
            "elements": sum(math.prod(encoder.shapes[key]) for key in encoder.sharded),
            "written": sum(pieces[key].tensor.numel() for key in offsets),
        }
    return {"step": job.step, "entries": summary}


def check_agreement(summaries: list[dict[str, Any]]) -> None:
    """Refuse a save in which the ranks mean different things, since part of the state would be lost."""
    first = summaries[0]
    for rank, other in enumerate(summaries):
        if other["step"] != first["step"] or other["entries"].keys() != first["entries"].keys():
            raise CheckpointError(
                f"Rank 0 saves {sorted(first['entries'])} at step {first['step']}, "
                f"but rank {rank} saves {sorted(other['entries'])} at step {other['step']}."
            )
    for name, entry in first["entries"].items():
        others = [summary["entries"][name] for summary in summaries]
        if any(other["layout"] != entry["layout"] for other in others):
            raise CheckpointError(f"{name!r} holds different tensors on different ranks. Wrap it in PerRank.")
        if sum(other["written"] for other in others) != entry["elements"]:
            raise CheckpointError(f"The ranks that save {name!r} do not hold each of its shards exactly once.")


def _stem(name: str) -> str:
    """An entry's name as a file name that is safe, and distinct even where letter case is ignored."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9]", "_", name)[:40]
    return f"{readable}.X{checksum(name.encode(errors='backslashreplace'))}"


class Writer:
    """Writes jobs in the order given. On rank 0 it also holds the lock, publishes and prunes."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.lock = FolderLock(storage)
        self.damaged: set[str] = set()
        self._permanent: dict[str, Manifest] = {}

    def claim(self) -> None:
        if not self.lock.held:
            self.lock.acquire()
            self._permanent.clear()
            publishing.tidy_all(self.storage)

    def start(self, job: Job, ranks: Ranks, after: Job | None) -> None:
        """Write in the background, once job `after` has ended."""
        # Not a daemon: a script that ends without `wait` still finishes its last checkpoint.
        arguments = (job, ranks, after.done if after else None)
        threading.Thread(target=self._run, args=arguments, name="checkpoint-write", daemon=False).start()

    def _run(self, job: Job, ranks: Ranks, after: threading.Event | None) -> None:
        try:
            if after is not None:
                after.wait()
            self._write(job, ranks)
        except Exception as error:
            kind = type(error) if isinstance(error, FolderInUseError | NewerFormatError) else CheckpointError
            job.error = failure = kind(f"Could not write {self.storage.locate(job.name)}: {error}")
            failure.__cause__, failure.errno = error, getattr(error, "errno", None)
            if ranks.rank == 0:
                with contextlib.suppress(OSError):  # Give back the space. If that fails, the next claim does.
                    self.lock.check()
                    publishing.tidy(self.storage, job.name)
        finally:
            job.parts, job.owner = [], None
            job.done.set()

    def _write(self, job: Job, ranks: Ranks) -> None:
        def begin(stems: list[list[str]]) -> tuple[str, str]:
            self.lock.check()
            return publishing.begin(self.storage, job.name, [stem for some in stems for stem in some])

        def write() -> dict[str, Any]:
            return {part.entry: vars(part.write(self.storage, work, tag, ranks.rank)) for part in job.parts}

        def publish(written: list[dict[str, Any]]) -> None:
            entries = {
                name: StoredEntry(per_rank, [Part(**parts[name]) for parts in written if name in parts])
                for name, per_rank in job.per_rank.items()
            }
            created = datetime.now(UTC).isoformat(timespec="microseconds")
            self.lock.check()
            publishing.publish(
                self.storage, job.name, work, Manifest(job.step, ranks.size, created, job.metrics, entries)
            )
            self._forget(job.name)
            try:
                publishing.tidy(self.storage, job.name)
                self._prune(job)
            except OSError as error:
                job.warning = f"Step {job.step} is saved, but older files could not be removed: {error}"

        work, tag = ranks.agree(lambda: [part.stem for part in job.parts], begin)
        ranks.agree(write, publish)

    def _prune(self, job: Job) -> None:
        if job.retention.last is None:
            return
        sound = {}
        for step in published_steps(self.storage, job.kind):
            name = folder_name(job.kind, step)
            permanent = job.retention.is_permanent(step)
            if manifest := (permanent and self._permanent.get(name)) or self._sound_manifest(name):
                sound[step] = manifest
                if permanent:
                    self._permanent[name] = manifest  # A long run has many, and each look is a request.
        for step in job.retention.expired({step: manifest.metrics for step, manifest in sound.items()}, job.step):
            publishing.remove(self.storage, folder_name(job.kind, step), sound[step].sizes())

    def _sound_manifest(self, name: str) -> Manifest | None:
        """None for a checkpoint that is known to be damaged or is of a newer format: those are never pruned."""
        if name in self.damaged:
            return None
        try:
            stored = StoredCheckpoint(self.storage, name)
            stored.check_sizes(stored.manifest.sizes())
        except (DamagedCheckpointError, NewerFormatError):
            return None
        return stored.manifest

    def set_aside_after(self, step: int, kinds: Sequence[str]) -> None:
        self.claim()
        self.lock.check()
        for kind in kinds:
            for later in reversed(published_steps(self.storage, kind)):
                if later > step:
                    publishing.set_aside(self.storage, folder_name(kind, later), "rewound")
                    self._forget(folder_name(kind, later))

    def _forget(self, name: str) -> None:
        self.damaged.discard(name)
        self._permanent.pop(name, None)
