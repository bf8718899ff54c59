"""Reading a checkpoint's entries without a `Checkpointer`. This takes no lock, so the run may be live."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from treadle.checkpointing.arguments import check_integer
from treadle.checkpointing.errors import CheckpointError
from treadle.checkpointing.format.codec import TensorPlaceholder
from treadle.checkpointing.format.names import CHECKPOINT, folder_name
from treadle.checkpointing.load.assemble import EntryReader, gc_paused
from treadle.checkpointing.load.backup import Backups, Undo
from treadle.checkpointing.load.search import read_newest
from treadle.checkpointing.load.verify import CheckpointReader
from treadle.checkpointing.ranks import RankGroup
from treadle.checkpointing.state import wrappers
from treadle.checkpointing.state.entry import Entry
from treadle.checkpointing.state.trees import as_tuple
from treadle.checkpointing.storage.location import Location, open_location

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint, as `read_checkpoint` returns them.

    Attributes:
        step: The checkpoint's step.
        path: The checkpoint's absolute path or URL.
        metrics: The metrics that were saved with it.
        state: The state of each entry that was read, by name. A per-rank entry is a list with one state for each rank.
    """

    step: int
    path: str
    metrics: dict[str, float]
    state: dict[str, Any]


@dataclass(frozen=True)
class LoadReport:
    """Which keys `load_weights` loaded, and which it did not. Printing the report gives a summary on one line.

    Attributes:
        step: The step of the checkpoint that was read.
        matched: The keys that were loaded.
        missing: The keys that only the module has. Their tensors are unchanged.
        unexpected: The keys that only the checkpoint has, after renaming. Their tensors were not read.
        mismatched: The keys that both have, but with different shapes. Their tensors are unchanged.
    """

    step: int
    matched: tuple[str, ...]
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: tuple[str, ...]

    def __str__(self) -> str:
        groups = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": self.mismatched}
        notes = [
            f"{len(keys)} {label} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
            for label, keys in groups.items()
            if keys
        ]
        return "; ".join([f"step {self.step}: {len(self.matched)} keys matched", *notes])


@gc_paused()
def read_checkpoint(
    path: Location,
    *,
    entries: Collection[str] | None = None,
    step: int | None = None,
    optional: Collection[str] = (),
    prefix: str | tuple[str, ...] = "",
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Read a checkpoint's entries as plain values, without building the objects that they belong to.

    Tensors arrive whole and on the CPU, however many ranks saved them. Only the requested tensors are read and
    verified. This takes no lock, so you can read from a run that is still training.

    Args:
        path: One checkpoint or snapshot, a folder of checkpoints, or a run folder that contains `checkpoints`, as a
            path or a URL. From a folder, the newest undamaged checkpoint is read.
        entries: The names of the entries to read. The default is all of them.
        step: Read this step instead of the newest.
        optional: The names of further entries to read if the checkpoint has them.
        prefix: Read only the values whose dotted path within their entry starts with this text, such as "encoder.".
            A tuple gives several prefixes.
        storage_options: Keyword arguments for the fsspec file system of a URL.

    Raises:
        CheckpointError: There is no usable checkpoint, or it lacks one of `entries`.
    """
    prefixes = as_tuple(prefix)

    def read(checkpoint: CheckpointReader) -> Checkpoint:
        manifest, state = checkpoint.manifest, {}
        wanted = manifest.entries if entries is None else as_tuple(entries)
        for name in dict.fromkeys([*wanted, *as_tuple(optional)]):
            if found := manifest.entries.get(name):
                readers = (EntryReader(checkpoint, parts) for parts in found.parts_by_state())
                values = [reader.read(_select(reader.outline, prefixes)) for reader in readers]
                state[name] = values if found.per_rank else values[0]
            elif name not in as_tuple(optional):
                raise checkpoint.missing_entry(name)
        return Checkpoint(manifest.step, checkpoint.path, manifest.metrics, state)

    return _read(path, step, storage_options, read)


def load_weights(
    module: nn.Module,
    path: Location,
    *,
    entry: str = "model",
    step: int | None = None,
    rename: Mapping[str, str] | Callable[[str], str | None] | None = None,
    strict: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Load into `module` the weights of a checkpoint whose keys and shapes match, and report the rest.

    Use this to start a changed model from a trained one. Only the matching tensors are read and verified. This takes
    no lock, so you can read from a run that is still training.

    Args:
        module: The model. It may be compiled, wrapped in DDP or sharded.
        path: A checkpoint, a snapshot or a folder, as for `read_checkpoint`.
        entry: The entry that holds the weights. The keys of nested dicts are joined with dots.
        step: Read this step instead of the newest.
        rename: Turns stored keys into the module's keys. Give a dict from old prefixes to new ones, of which the
            longest match applies. Or give a function that returns the new key, or None to drop the key.
        strict: Raise unless every key matches.
        storage_options: Keyword arguments for the fsspec file system of a URL.

    Raises:
        CheckpointError: There is no usable checkpoint, or it lacks `entry`.
        ValueError: No key matches, or `strict` is set and some key does not. The module is then unchanged.
    """
    target = Entry({entry: module}, entry)
    own = target.state

    def read(checkpoint: CheckpointReader) -> tuple[LoadReport, Any]:
        if entry not in checkpoint.manifest.entries:
            raise checkpoint.missing_entry(entry)
        found = checkpoint.manifest.entries[entry]
        reader = EntryReader(checkpoint, found.parts_for(0))
        offered: dict[str, Any] = {}
        for key, value in _renamed(reader.outline, "", rename, own):
            if key in offered:
                raise ValueError(f"Two keys of {entry!r} in {checkpoint.path} both become {key!r}.")
            offered[key] = value
        fitting = {key: value for key, value in offered.items() if key in own and _fits(value, own[key])}
        report = LoadReport(
            checkpoint.manifest.step,
            matched=tuple(fitting),
            missing=tuple(key for key in own if key not in offered),
            unexpected=tuple(key for key in offered if key not in own),
            mismatched=tuple(key for key in offered if key in own and key not in fitting),
        )
        if not fitting or (strict and (report.missing or report.unexpected or report.mismatched)):
            raise ValueError(f"{entry!r} in {checkpoint.path} does not fit the module: {report}.")
        return report, reader.read(fitting, own)

    report, state = _read(path, step, storage_options, read)
    with contextlib.closing(Backups()) as backups:
        undo = Undo()
        try:
            with undo.changing(target.backup(backups.keep)):
                state = wrappers.rewrap_module_state(state, module.state_dict(), module)
                module.load_state_dict(state, strict=False)
                target.check_filled(state)
        except BaseException as error:
            undo.run(error)
            raise
    return report


def _read(
    path: Location, step: int | None, options: Mapping[str, Any] | None, read: Callable[[CheckpointReader], T]
) -> T:
    storage, only = open_location(path, options)
    if step is not None:
        step = check_integer("step", step)
        if only is not None and storage.read_manifest(only).step != step:
            raise ValueError(f"{path} is one checkpoint, and not that of step {step}.")
        only = only or folder_name(CHECKPOINT, step)
    result = read_newest(storage, read, RankGroup(), only, damaged=set(), stacklevel=4)
    if result is None:
        raise CheckpointError(f"There is no checkpoint in {storage.locate()}.")
    return result


def _select(outline: Any, prefixes: tuple[str, ...], path: str = "") -> Any:
    """Return the values of `outline` whose dotted paths start with one of `prefixes`."""
    if "" in prefixes or not isinstance(outline, dict):
        return outline
    selected = {}
    for key, value in outline.items():
        inner = f"{path}{key}"
        if inner.startswith(prefixes):
            selected[key] = value
        elif isinstance(value, dict) and any(prefix.startswith(inner + ".") for prefix in prefixes):
            selected[key] = _select(value, prefixes, inner + ".")
    return selected


def _renamed(outline: Any, path: str, rename: Any, own: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each value under its new dotted key. A mapping that the module takes as its extra state stays whole."""
    for key, value in outline.items() if isinstance(outline, dict) else ():
        old = new = f"{path}{key}"
        if callable(rename):
            new = rename(old)
        elif fits := [prefix for prefix in rename or () if old.startswith(prefix)]:
            longest = max(fits, key=len)
            new = rename[longest] + old.removeprefix(longest)
        if isinstance(value, dict) and new not in own:
            yield from _renamed(value, old + ".", rename, own)
        elif new is not None:
            yield new, value


def _fits(stored: Any, own: Any) -> bool:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own) or not isinstance(stored, TensorPlaceholder):
        return True
    return stored.shape == tuple(own.shape)
