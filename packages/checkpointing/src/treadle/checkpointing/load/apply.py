import contextlib
import warnings
from collections.abc import Callable, Collection

from treadle.checkpointing.errors import CheckpointWarning
from treadle.checkpointing.load.assemble import LoadedStates
from treadle.checkpointing.ranks import RankGroup
from treadle.checkpointing.state.optimizers import OptimizerFitter
from treadle.checkpointing.state.shards import split_like
from treadle.checkpointing.state.trees import as_tuple, map_leaves


def fit_states(loaded: LoadedStates, optional: Collection[str], *, adapted: bool) -> None:
    """Raise if a required entry has no state. If listeners have `adapted` the states, split the tensors they made."""
    for entry in loaded.entries:
        name, states = entry.name, loaded.states
        if name not in states and name not in loaded.skipped and name not in as_tuple(optional):
            raise loaded.checkpoint.missing_entry(name)
        if adapted and name in states and name not in loaded.of_all_ranks:
            states[name] = map_leaves(states[name], loaded.template(entry, states[name]), split_like)


def apply_states(loaded: LoadedStates, ranks: RankGroup) -> None:
    """Load each entry that has a state, in order. If that raises on any rank, undo it on all."""
    for name in sorted(loaded.skipped):
        warnings.warn(
            f"{name!r} is left as it is: {loaded.checkpoint.path} holds it for each of "
            f"{loaded.checkpoint.manifest.world_size} ranks, and this run has {ranks.size}.",
            CheckpointWarning,
            stacklevel=4,
        )
    entries = [entry for entry in loaded.entries if entry.name in loaded.states]
    undo: list[Callable[[], None]] = []
    try:
        with ranks.together():
            # All backups come first: loading one object may change another, as a scheduler does its optimizer.
            backups = [entry.backup() for entry in entries]
            fitter = OptimizerFitter(loaded.targets, loaded.states, loaded.notes)
            undo.append(fitter.undo)
            for entry, restore in zip(entries, backups, strict=True):
                undo.append(restore)
                if entry.name in loaded.of_all_ranks:
                    entry.target.load_rank_states(loaded.states[entry.name])
                else:
                    entry.load(fitter.fit(entry.name), loaded.notes.get(entry.name, {}))
            fitter.check_shapes()
    except BaseException:
        for restore in undo:
            with contextlib.suppress(Exception):  # An object that refuses every state has not changed.
                restore()
        raise
