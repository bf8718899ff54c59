"""From a stored checkpoint to values, and the search for the newest one that verifies."""

from __future__ import annotations

import contextlib
import gc
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from treadle.checkpointing.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError
from treadle.checkpointing.format.codec import Derived, Stored, decode, map_leaves
from treadle.checkpointing.format.manifest import FORMAT, MANIFEST, Part
from treadle.checkpointing.format.names import CHECKPOINT, folder_name, is_published, published_steps
from treadle.checkpointing.format.tensor_file import bytes_of
from treadle.checkpointing.load.verify import Span, StoredCheckpoint, watch
from treadle.checkpointing.ranks import Ranks
from treadle.checkpointing.state import shards
from treadle.checkpointing.state.shards import Box
from treadle.checkpointing.storage.local import Storage

T = TypeVar("T")
_ATTEMPTS = 100


class EntryReader:
    """Reads some parts of one entry. `outline` is its state with stand-ins for the tensors."""

    def __init__(self, stored: StoredCheckpoint, parts: Sequence[Part]) -> None:
        self._stored = stored
        self._headers: dict[str, Span] = {}
        self._rows: dict[str, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
        for part in parts:
            index = stored.index(part)
            if part is parts[0]:
                self.outline = decode(index["tree"])
            if part.tensors:
                header = index["header"]
                self._headers[part.tensors] = Span(part.tensors, header["start"], header["stop"], header["xxh3"])
                for key, row in index["tensors"].items():
                    self._rows[key].append((part.tensors, row))

    def read(self, outline: Any, template: Any = None) -> Any:
        """Fill in `outline`, or any selection from it. Where `template` has a DTensor, read only this rank's share."""
        spans: list[Span] = []
        overlaps: list[tuple[Tensor, Box, Span, Box]] = []
        tensors: dict[tuple[str, Box], Tensor] = {}

        def plan(leaf: Any, like: Any) -> None:
            for stored in leaf.parts if isinstance(leaf, Derived) else [leaf] if isinstance(leaf, Stored) else []:
                box = _box(stored, like if stored is leaf else None)
                if (stored.key, box) not in tensors:
                    tensors[stored.key, box] = self._plan(stored, box, spans, overlaps)

        def build(leaf: Any, like: Any) -> Any:
            if isinstance(leaf, Derived):
                return leaf.build(*(tensors[part.key, _box(part, None)] for part in leaf.parts))
            if not isinstance(leaf, Stored):
                return leaf
            at = (leaf.key, _box(leaf, like))
            if _splits(like, leaf.shape):
                return shards.from_local(tensors[at], like, leaf.shape)
            if leaf.order is not None and tensors[at].is_contiguous():
                tensors[at] = torch.empty_permuted(leaf.shape, leaf.order, dtype=leaf.dtype, device="cpu").copy_(
                    tensors[at]
                )
            return tensors[at]

        map_leaves(outline, template, plan)
        files = {span.file for span in spans} | {span.file for _, _, span, _ in overlaps}
        self._stored.read([*(self._headers[file] for file in files), *spans])
        for tensor, box, span, held in overlaps:  # One at a time, so that resharding needs little extra memory.
            shard = torch.empty(held.shape, dtype=tensor.dtype, device="cpu")
            self._stored.read([span._replace(into=bytes_of(shard))])
            if common := box.overlap(held):
                tensor[common.within(box)] = shard[common.within(held)]
        return map_leaves(outline, template, build)

    def _plan(
        self, stored: Stored, box: Box, spans: list[Span], overlaps: list[tuple[Tensor, Box, Span, Box]]
    ) -> Tensor:
        """Allocate the tensor for `box`, and list the reads that fill it."""
        tensor = torch.empty(box.shape, dtype=stored.dtype, device="cpu")
        filled = 0
        for file, row in self._rows[stored.key]:
            shape = tuple(row["shape"])
            held = Box(tuple(row["offset"]), shape) if "offset" in row else shards.whole(shape)
            common = box if held == box else box.overlap(held)
            if common is None:
                continue
            if row["stop"] - row["start"] != math.prod(shape) * stored.dtype.itemsize:
                raise DamagedCheckpointError(f"{self._stored.path}/{file} has the wrong size for {stored.key}")
            filled += math.prod(common.shape)
            span = Span(file, row["start"], row["stop"], row["xxh3"])
            place = tensor if common == box else tensor[common.within(box)]
            if common == held and place.is_contiguous():
                spans.append(span._replace(into=bytes_of(place)))
            else:
                overlaps.append((tensor, box, span, held))
        if filled != tensor.numel():
            raise DamagedCheckpointError(f"{self._stored.path} lacks a part of {stored.key}")
        return tensor


def _splits(like: Any, shape: tuple[int, ...]) -> bool:
    return shards.is_sharded(like) and like.ndim == len(shape)


def _box(stored: Stored, like: Any) -> Box:
    return shards.local_box(like, stored.shape) if _splits(like, stored.shape) else shards.whole(stored.shape)


def shard_like(leaf: Any, like: Any) -> Any:
    """Split a whole tensor as `like` is split, for values that a listener has moved or made."""
    if not isinstance(leaf, Tensor) or shards.is_sharded(leaf) or not _splits(like, tuple(leaf.shape)):
        return leaf
    shape = tuple(leaf.shape)
    return shards.from_local(leaf[shards.local_box(like, shape).within(shards.whole(shape))].clone(), like, shape)


def missing_entry(stored: StoredCheckpoint, name: str) -> CheckpointError:
    return CheckpointError(f"{stored.path} has no entry {name!r}. It has: {', '.join(stored.manifest.entries)}.")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A load makes many objects, and each full garbage collection on the way would walk them all again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def read_newest(
    storage: Storage,
    read: Callable[[StoredCheckpoint], T],
    *,
    ranks: Ranks,
    only: str | None = None,
    damaged: set[str] | None = None,
) -> T | None:
    """Apply `read` to the newest checkpoint in which no rank finds damage, or to the one named `only`.

    Returns None if there are no checkpoints. The names of those passed over are added to `damaged`.
    """
    problems: dict[str, str] = {}

    def candidates() -> list[str]:
        if only is None:
            names = [folder_name(CHECKPOINT, step) for step in published_steps(storage, CHECKPOINT)]
            # A writer may have set the last one aside, and been killed before it published another.
            if not names and any(name.startswith(CHECKPOINT) and ".damaged" in name for name in storage.folders()):
                raise DamagedCheckpointError(
                    f"{storage.locate()} holds only damaged checkpoints. Move them away to start afresh."
                )
            if not names and _is_one_checkpoint(storage):
                raise CheckpointError(
                    f"{storage.locate()} is one checkpoint, not a folder of them. Move it into one, "
                    "named as in step_000000500, or use `read_checkpoint` or `load_weights`."
                )
            return names
        if not is_published(storage, only):
            steps = ", ".join(map(str, published_steps(storage, CHECKPOINT)[-10:])) or "none"
            raise CheckpointError(f"There is no checkpoint {storage.locate(only)}. The newest steps there: {steps}.")
        return [only]

    overtaken = 0
    while overtaken < _ATTEMPTS:
        names = [name for name in ranks.on_first(candidates) if name not in problems]
        if not names:
            if problems:
                first = next(iter(problems.values()))
                raise DamagedCheckpointError(
                    f"None of the {len(problems)} checkpoints in {storage.locate()} is usable: {first}. "
                    "Restore one, or move them away to start afresh."
                )
            return None
        result, problem = _attempt(storage, names[-1], read, ranks)
        if problem is None:
            return result
        if not problem:
            overtaken += 1
            continue
        problems[names[-1]] = problem
        if damaged is not None:
            damaged.add(names[-1])
        if only is not None:
            raise DamagedCheckpointError(f"The checkpoint is damaged: {problem}.")
        if len(names) > 1:
            warnings.warn(f"Passing over a damaged checkpoint: {problem}.", CheckpointWarning, stacklevel=4)
    unshared = ", or some rank does not see the same folder as rank 0" if ranks.size > 1 else ""
    raise CheckpointError(f"The checkpoints in {storage.locate()} are pruned faster than they can be read{unshared}.")


def _is_one_checkpoint(storage: Storage) -> bool:
    """As when a user has copied a step's folder to `best/`."""
    return MANIFEST in (storage.sizes("") or ()) and f'"{FORMAT}"'.encode() in storage.read(MANIFEST)


def _attempt(
    storage: Storage, name: str, read: Callable[[StoredCheckpoint], T], ranks: Ranks
) -> tuple[T | None, str | None]:
    """Return this rank's result and the first problem of any rank, which is "" if a live writer got there first."""
    result: T | None = None

    def work() -> str | None:
        nonlocal result
        changed = watch(storage, name)
        try:
            result = read(StoredCheckpoint(storage, name))
        except DamagedCheckpointError as error:
            return "" if changed() else str(error)
        return None

    problem = ranks.agree(work, lambda found: next((text for text in found if text is not None), None))
    return (result if problem is None else None), problem
