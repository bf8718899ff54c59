"""Restoring a state from another run's checkpoint. The states are first made to fit, then applied as in a load."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from treadle.checkpointing.branch.moments import carry_over
from treadle.checkpointing.branch.owners import StoredOptimizer, find_owners
from treadle.checkpointing.branch.weights import MODEL, ModelKeys
from treadle.checkpointing.errors import CheckpointError, reading_into_memory
from treadle.checkpointing.listeners import Listeners
from treadle.checkpointing.load.apply import apply_states, damage_as_change, fit_states
from treadle.checkpointing.load.assemble import EntryReader
from treadle.checkpointing.load.search import read_newest
from treadle.checkpointing.load.states import LoadedStates, StateReader
from treadle.checkpointing.load.verify import CheckpointReader
from treadle.checkpointing.ranks import RankGroup
from treadle.checkpointing.state.entry import Entry, target_of
from treadle.checkpointing.state.parameters import ParameterNames
from treadle.checkpointing.state.trees import is_optimizer_state
from treadle.checkpointing.storage.base import Storage
from treadle.checkpointing.storage.location import Location, open_location


@dataclasses.dataclass(frozen=True)
class Parent:
    """The checkpoint that `Checkpointer.branch` started from, and what was taken from it.

    Attributes:
        step: The checkpoint's step.
        path: The checkpoint's absolute path or URL.
        entries: The names of the entries that were restored.
        notes: One sentence for each thing that could not be carried over, or that had to be inferred.
    """

    step: int
    path: str
    entries: tuple[str, ...]
    notes: tuple[str, ...]


def branch_from(
    source: Location,
    options: Mapping[str, Any] | None,
    state: Mapping[str, Any],
    listeners: Listeners,
    ranks: RankGroup,
    mixed: set[str],
    defer: bool,
) -> Parent:
    """Do the work of `Checkpointer.branch`."""
    with ranks.together():
        if MODEL not in state:
            raise ValueError(f"A branch needs the entry {MODEL!r}, but the state has only {tuple(state)}.")
        storage, only = _open_source(source, options)
    branch = _Branch(state, ranks, defer=defer)
    if (loaded := read_newest(storage, branch.read, ranks, only, damaged=set())) is None:
        raise CheckpointError(
            f"There is no checkpoint in {storage.locate()}. If another tool wrote it, run `treadle-checkpoint convert`."
        )
    step, path = loaded.checkpoint.manifest.step, loaded.checkpoint.path
    with damage_as_change(), ranks.together(slow=True):  # Comparing tied weights may read them.
        loaded.states = listeners.adapt("adapt_load", step, loaded.states)
        notes = branch.fit(loaded)
        fit_states(loaded, [name for name in state if name != MODEL], adapted=listeners.have("adapt_load"))
    with reading_into_memory(path), branch.keys.explaining_misfit(loaded.states.get(MODEL), path):
        apply_states(loaded, ranks, mixed)
    return Parent(step, path, tuple(name for name in state if name in loaded.states), tuple(notes))


def _open_source(source: Location, options: Mapping[str, Any] | None) -> tuple[Storage, str | None]:
    try:
        storage, only = open_location(source, options)
    except NotADirectoryError as error:
        raise NotADirectoryError(f"{error} Make a checkpoint of it with `treadle-checkpoint convert`.") from None
    if storage.root_kind() == "missing":
        raise CheckpointError(f"There is no folder {source}.")
    return storage, only


def _is_optimizer_name(name: str) -> bool:
    return name.partition(".")[0] == "optimizer"


class _Branch:
    """Reads the parent's states and makes them fit the live objects, none of which changes here."""

    keys: ModelKeys

    def __init__(self, state: Mapping[str, Any], ranks: RankGroup, *, defer: bool) -> None:
        self._state, self._ranks, self._defer = state, ranks, defer
        self._entries: dict[str, Entry] = {}
        self._optimizers: dict[str, Optimizer] = {}
        self._names = ParameterNames({})

    def read(self, checkpoint: CheckpointReader) -> LoadedStates:
        """Read what a load would, but with the model under the live keys, and with every optimizer of the parent."""
        if not self._entries:
            self._take_entries()
        loaded = LoadedStates(checkpoint, list(self._entries.values()))
        model, read_entry = self._entries[MODEL], StateReader({}, self._ranks, defer=self._defer).read_entry
        self.keys = ModelKeys(model, self._names)
        if isinstance(model.target, nn.Module) and (reader := self._open(checkpoint, MODEL)):
            loaded.notes[MODEL] = reader.notes
            loaded.states[MODEL] = read_entry(reader, self.keys.rename(reader.outline), model.state, [model.target])
            self.keys.remember(loaded.states[MODEL])
        for name in checkpoint.manifest.entries if self._optimizers else ():
            reader = self._open(checkpoint, name) if self._may_hold_moments(name) else None
            if reader and is_optimizer_state(reader.outline):
                loaded.notes[name] = reader.notes
                stored = self._find_owners(name, reader.outline, reader.notes)
                optimizers = self._optimizers.values()
                loaded.states[name] = read_entry(reader, reader.outline, stored.shard_template(), optimizers)
        rest = [entry for name, entry in self._entries.items() if name not in loaded.states]
        others = StateReader({}, self._ranks, rest, defer=self._defer).read(checkpoint)
        states, notes = loaded.states | others.states, loaded.notes | others.notes
        return dataclasses.replace(others, entries=loaded.entries, states=states, notes=notes)

    def fit(self, loaded: LoadedStates) -> list[str]:
        """Change the states that the listeners have returned into those to apply, and return the notes on that."""
        states, notes = loaded.states, list[str]()
        if MODEL in states and MODEL not in loaded.of_all_ranks:
            states[MODEL], notes = self.keys.complete(states[MODEL])
        stored = [
            self._find_owners(name, states.pop(name), loaded.notes.get(name, {}))
            for name in tuple(states)
            if self._optimizers and self._may_hold_moments(name) and is_optimizer_state(states[name])
        ]
        for name, entry in self._entries.items():
            if name in states and (_is_optimizer_name(name) or isinstance(entry.target, Optimizer)):
                notes.append(f"{name!r} has the parent's settings too, since its state is not laid out as torch's is.")
        live = {name: each for name, each in self._optimizers.items() if name not in {*states, *loaded.skipped}}
        carried, more = carry_over(live, stored, self._names)
        for name, (state, entry_notes) in carried.items():
            states[name], loaded.notes[name] = state, entry_notes
        return notes + more

    def _take_entries(self) -> None:
        self._entries = {name: Entry(self._state, name) for name in self._state}
        # Only now: FSDP puts its shards back in the module on `state_dict`.
        self._names = ParameterNames({name: target_of(given) for name, given in self._state.items()})
        self._optimizers = {
            name: entry.target
            for name, entry in self._entries.items()
            if isinstance(entry.target, Optimizer) and is_optimizer_state(entry.state)
        }

    def _may_hold_moments(self, name: str) -> bool:
        return name in self._optimizers or (_is_optimizer_name(name) and name not in self._entries)

    def _find_owners(self, name: str, state: Any, notes: Mapping[str, Any]) -> StoredOptimizer:
        return find_owners(name, state, notes, self.keys, self._optimizers, self._names)

    def _open(self, checkpoint: CheckpointReader, name: str) -> EntryReader | None:
        """Return the reader of an entry, unless that is missing or was saved for each of another number of ranks."""
        found = checkpoint.manifest.entries.get(name)
        if found is None or (found.per_rank and checkpoint.manifest.world_size != self._ranks.size):
            return None
        return EntryReader(checkpoint, found.parts_for(self._ranks.rank))
