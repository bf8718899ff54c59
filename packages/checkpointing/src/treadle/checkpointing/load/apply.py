"""Put a checkpoint into live objects: all of them on all ranks, or none."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.checkpointing.errors import CheckpointWarning
from treadle.checkpointing.load.assemble import EntryReader
from treadle.checkpointing.load.verify import StoredCheckpoint
from treadle.checkpointing.ranks import Ranks
from treadle.checkpointing.state.entry import Entry


@dataclass
class Fetched:
    """Verified states by entry. Those named in `regrouped` are lists: the states of another number of ranks."""

    stored: StoredCheckpoint
    states: dict[str, Any] = field(default_factory=dict)
    regrouped: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)


def fetch(stored: StoredCheckpoint, entries: Sequence[Entry], ranks: Ranks) -> Fetched:
    """Read what this rank needs of `entries`. No live object changes."""
    fetched = Fetched(stored)
    for entry in entries:
        found = stored.manifest.entries.get(entry.name)
        if found is None:
            continue
        if not found.per_rank or stored.manifest.world_size == ranks.size:
            reader = EntryReader(stored, [found.parts[ranks.rank]] if found.per_rank else found.parts)
            fetched.states[entry.name] = reader.read(reader.outline, entry.template(reader.outline))
        elif hasattr(entry.target, "load_rank_states"):
            readers = (EntryReader(stored, [part]) for part in found.parts)
            fetched.states[entry.name] = [reader.read(reader.outline) for reader in readers]
            fetched.regrouped.add(entry.name)
        else:
            fetched.skipped.add(entry.name)
    return fetched


def warn_of_skipped(fetched: Fetched, ranks: Ranks) -> None:
    for name in sorted(fetched.skipped):
        warnings.warn(
            f"{name!r} is left as it is: {fetched.stored.path} holds it for each of "
            f"{fetched.stored.manifest.world_size} ranks, and this run has {ranks.size}.",
            CheckpointWarning,
            stacklevel=4,
        )


def apply(entries: Sequence[Entry], states: Mapping[str, Any], regrouped: Collection[str], ranks: Ranks) -> None:
    """Load each entry that `states` has, in order. If that raises on any rank, undo it on all."""
    entries = [entry for entry in entries if entry.name in states]
    undo: list[Callable[[], None]] = []
    touched = 0

    def load() -> None:
        nonlocal touched
        # All copies come first: loading one object may change another, as a scheduler does its optimizer.
        undo.extend(entry.backup() for entry in entries)
        for entry in entries:
            touched += 1
            if entry.name in regrouped:
                entry.target.load_rank_states(states[entry.name])
            else:
                entry.load(states[entry.name])

    try:
        ranks.on_all(load)
    except BaseException:
        for restore in undo[:touched]:
            with contextlib.suppress(Exception):  # An object that refuses every state has not changed.
                restore()
        raise
