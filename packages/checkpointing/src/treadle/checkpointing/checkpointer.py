"""`Checkpointer`: save state in the background, and get the newest good one back."""

from __future__ import annotations

import logging
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import Any, Literal, Self

import torch

from treadle.checkpointing.errors import CheckpointWarning
from treadle.checkpointing.format.codec import map_leaves
from treadle.checkpointing.format.names import CHECKPOINT, NAME, SNAPSHOT, folder_name, published_steps
from treadle.checkpointing.load import apply as restoring
from treadle.checkpointing.load.assemble import collector_paused, missing_entry, read_newest, shard_like
from treadle.checkpointing.load.partial import names_in
from treadle.checkpointing.load.verify import StoredCheckpoint
from treadle.checkpointing.ranks import World
from treadle.checkpointing.save import writer as saving
from treadle.checkpointing.save.retention import Retention
from treadle.checkpointing.save.staging import Buffer
from treadle.checkpointing.save.writer import Job, Writer
from treadle.checkpointing.state.entry import Entry
from treadle.checkpointing.storage.local import Location, open_storage


class Checkpointer:
    """Writes checkpoints to one folder and loads them back. Use it from one thread.

    A `state` maps entry names to objects with `state_dict` and `load_state_dict`, or to tensors, random
    generators or plain values. Under `torch.distributed`, every rank calls `save`, `snapshot`, `load`,
    `claim` and `rewind` together.

    Args:
        folder: A path, or an fsspec URL such as "s3://bucket/run". Nothing is written before `claim` or `save`.
        keep_last: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also keep the steps that are multiples of this.
        keep_steps: Also keep these steps.
        keep_best: Also keep this many with the best value of `monitor`.
        monitor: A name in the `metrics` given to `save`.
        mode: Whether lower ("min") or higher ("max") is better.
        snapshot_every: Make `snapshot` write at the multiples of this step.
        snapshot_entries: The entries that a snapshot holds, where the state has them.
        keep_snapshots: How many of the newest snapshots to keep. None keeps all.
        collective: False makes this process act alone even though a process group exists.
        storage_options: For the fsspec file system of a URL.
    """

    def __init__(
        self,
        folder: Location,
        *,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        keep_steps: Collection[int] = (),
        keep_best: int = 0,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        snapshot_every: int | None = None,
        snapshot_entries: Collection[str] = ("model", "ema"),
        keep_snapshots: int | None = None,
        collective: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        counts = {"keep_last": keep_last, "keep_every": keep_every, "snapshot_every": snapshot_every}
        for name, count in (counts | {"keep_snapshots": keep_snapshots}).items():
            if count is not None:
                _whole(name, count, least=1)
        if (_whole("keep_best", keep_best) > 0) != (monitor is not None):
            raise ValueError("keep_best and monitor go together: give both or neither.")
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
        steps = frozenset(_whole("Each of keep_steps", step) for step in keep_steps)
        self._retention = Retention(keep_last, keep_every, steps, best=keep_best, metric=monitor, mode=mode)
        self._snapshot_retention = Retention(keep_snapshots)
        self._snapshot_every, self._snapshot_entries = snapshot_every, tuple(names_in(snapshot_entries))
        self._storage = open_storage(folder, storage_options)
        if NAME.fullmatch(self.folder.rpartition("/")[2]):  # `load` would find nothing in it, and start afresh.
            raise ValueError(f"{folder} is one checkpoint. Give the folder above it, and `step=` to `load`.")
        self._writer = Writer(self._storage)
        self._world = World(collective=collective)
        self._listeners: list[object] = []
        self._buffers: dict[str, dict[str, Buffer]] = {CHECKPOINT: {}, SNAPSHOT: {}}
        self._jobs: list[Job] = []
        self._loaded_metrics: dict[int, Mapping[str, float]] = {}
        weakref.finalize(self, _abandon, self._writer, self._jobs, os.getpid())

    @property
    def folder(self) -> str:
        """The absolute path, or the URL."""
        return self._storage.locate()

    @property
    def keep_last(self) -> int | None:
        """As it was given."""
        return self._retention.last

    @property
    def keep_steps(self) -> frozenset[int]:
        """As they were given. A loop that is to keep them must save at them."""
        return self._retention.steps

    def save(self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, float] | None = None) -> None:
        """Copy `state`, and write it in the background. A checkpoint of the same step is replaced.

        This first waits for the save before it, and raises if that one failed. Saving the step that was just loaded,
        without `metrics`, keeps those that it had.
        """
        step = _whole("step", step)
        # A snapshot of this same step has buffers of its own, so there is no need to wait for it.
        self._finish_together(lambda job: job.kind == CHECKPOINT or job.step != step)
        if metrics is None:
            metrics = self._loaded_metrics.get(step)
        self._loaded_metrics = {}
        values = {str(name): float(value) for name, value in (metrics or {}).items()}
        self._start(Job(CHECKPOINT, step, values, self._retention), state)

    def snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        """Write a weights-only snapshot if `snapshot_every` makes one due. A run never resumes from one."""
        if self._snapshot_every is None or step % self._snapshot_every:
            return
        chosen = {name: state[name] for name in self._snapshot_entries if name in state}
        if not chosen:
            raise ValueError(f"snapshot_entries is {self._snapshot_entries}, but the state has only {tuple(state)}.")
        self._finish_together(lambda job: job.kind == SNAPSHOT)
        self._start(Job(SNAPSHOT, _whole("step", step), {}, self._snapshot_retention), chosen)

    @collector_paused()
    def load(self, state: Mapping[str, Any], *, step: int | None = None, optional: Collection[str] = ()) -> int | None:
        """Restore `state` from the newest checkpoint that verifies, or from `step`. If this raises, nothing changed.

        Entries load in the mapping's order, and others in the checkpoint are not read. Tensors, generators,
        dicts and lists are restored in place; other plain values are replaced in the mapping.

        Args:
            state: What to restore.
            step: Load this step or raise, with no falling back.
            optional: Entries to leave alone if the checkpoint lacks them.

        Returns:
            The step restored, or None if the folder has no checkpoint.
        """
        _check_state(state)
        only = None if step is None else folder_name(CHECKPOINT, _whole("step", step))
        self._finish_together(lambda job: True)
        ranks, _ = self._world.ranks()
        entries: list[Entry] = []

        def fetch(stored: StoredCheckpoint) -> restoring.Fetched:
            entries[:] = entries or [Entry(state, name) for name in state]
            return restoring.fetch(stored, entries, ranks)

        fetched = read_newest(self._storage, fetch, ranks=ranks, only=only, damaged=self._writer.damaged)
        if fetched is None:
            return None
        loaded = fetched.stored.manifest.step

        def adapt() -> None:
            states = fetched.states = self._adapt("adapt_load", loaded, fetched.states)
            adapted = any(hasattr(listener, "adapt_load") for listener in self._listeners)
            for entry in entries:
                name = entry.name
                if name not in states and name not in fetched.skipped and name not in names_in(optional):
                    raise missing_entry(fetched.stored, name)
                if adapted and name in states and name not in fetched.regrouped:
                    states[name] = map_leaves(states[name], entry.template(states[name]), shard_like)

        ranks.on_all(adapt)
        restoring.warn_of_skipped(fetched, ranks)
        restoring.apply(entries, fetched.states, fetched.regrouped, ranks)
        self._loaded_metrics = {loaded: fetched.stored.manifest.metrics}
        self._tell("on_load", loaded)
        return loaded

    def steps(self) -> list[int]:
        """The published steps, ascending. They are not verified, and a save in flight is not among them."""
        return published_steps(self._storage, CHECKPOINT)

    def claim(self) -> None:
        """Take the folder's lock now rather than at the first save, and clear a killed job's leftovers."""
        self._world.ranks()[0].on_first(self._writer.claim)

    def rewind(self, step: int) -> None:
        """Set aside the checkpoints and snapshots later than `step`, as `<name>.rewound`, for a rollback."""
        step = _whole("step", step)
        self._finish_together(lambda job: True)
        self._world.ranks()[0].on_first(lambda: self._writer.set_aside_after(step, (SNAPSHOT, CHECKPOINT)))

    def poll(self) -> None:
        """Tell listeners of writes that have ended. This never blocks, and leaves a failure for `wait` to raise."""
        for job in tuple(self._jobs):
            if job.announced or not job.done.is_set():
                continue
            job.announced = True
            if job.kind == CHECKPOINT and job.error is None:
                self._tell("on_save_success", job.step)
            elif job.kind == CHECKPOINT:
                self._tell("on_save_failure", job.step, job.error)
            if job.warning is not None:
                warnings.warn(job.warning, CheckpointWarning, stacklevel=2)

    def wait(self) -> None:
        """Return once all that was saved is durable. A write that failed raises here, once.

        This is not collective. If only some ranks have met a failure here, the next collective call raises it on all.
        """
        self._finish(lambda job: True)

    def close(self) -> None:
        """`wait`, then release the lock and the buffers. This is not collective, and the object stays usable."""
        try:
            self.wait()
        finally:
            if all(job.done.is_set() for job in self._jobs):
                self._writer.lock.release()
                for buffers in self._buffers.values():
                    buffers.clear()

    def add_listener(self, listener: object) -> None:
        """Call whichever of these methods `listener` has, always on the caller's thread.

        `on_save_start(step)`, `on_save_copied(step)`, `on_save_success(step)`, `on_save_failure(step, error)` and
        `on_load(step)` report on checkpoints. `adapt_save(step, states)` and `adapt_load(step, states)` get a dict
        of each entry's state, and may change it or return another. `adapt_save` also sees snapshots, and its
        tensors are the live ones: replace them, never write to them.
        """
        if not any(listener is known for known in self._listeners):
            self._listeners.append(listener)

    def remove_listener(self, listener: object) -> None:
        """Undo `add_listener`."""
        self._listeners = [known for known in self._listeners if known is not listener]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.close()
        except OSError as failure:
            if error is None:
                raise
            error.add_note(str(failure))  # The exception that ended the block is the one to show.

    def _start(self, job: Job, state: Mapping[str, Any]) -> None:
        _check_state(state)
        ranks, background = self._world.ranks()
        tell = self._tell if job.kind == CHECKPOINT else lambda *_: None

        def copy() -> dict[str, Any]:
            tell("on_save_start", job.step)
            with torch.no_grad():
                entries = [Entry(state, name) for name in state]
                states = self._adapt("adapt_save", job.step, {entry.name: entry.state for entry in entries})
                if ranks.rank == 0:  # Only now: a refusal must not strand the others in a collective `state_dict`.
                    self._writer.claim()
                return saving.stage(job, entries, states, self._buffers[job.kind], ranks)

        try:
            ranks.agree(copy, saving.check_agreement)
        except Exception as error:
            tell("on_save_failure", job.step, error)
            raise
        job.owner = self
        self._writer.start(job, background, self._jobs[-1] if self._jobs else None)
        self._jobs.append(job)
        tell("on_save_copied", job.step)

    def _finish_together(self, wanted: Callable[[Job], bool]) -> None:
        """`_finish`, raising on every rank or on none.

        A rank that has caught the failure in `wait` or `close` would otherwise go on alone, and wait for the others.
        """
        self._world.ranks()[0].on_all(lambda: self._finish(wanted))

    def _finish(self, wanted: Callable[[Job], bool]) -> None:
        """Wait for some jobs, and raise the first failure among them."""
        jobs = [job for job in self._jobs if wanted(job)]
        for job in jobs:
            job.done.wait()
        self.poll()
        self._jobs[:] = [job for job in self._jobs if not any(job is ended for ended in jobs)]
        if failures := [job.error for job in jobs if job.error is not None]:
            for later in failures[1:]:
                failures[0].add_note(str(later))
            raise failures[0]

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in tuple(self._listeners):
            if method := getattr(listener, event, None):
                method(*arguments)

    def _adapt(self, hook: str, step: int, states: dict[str, Any]) -> dict[str, Any]:
        for listener in tuple(self._listeners):
            if method := getattr(listener, hook, None):
                # Copy the containers, so that a listener's edits cannot reach an object's own dicts.
                states = map_leaves(states, None, lambda leaf, _: leaf)
                changed = method(step, states)
                states = states if changed is None else dict(changed)
        return states


def _whole(name: str, value: Any, *, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def _check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f'The state must map names to objects, as in {{"model": model}}, not be a {type(state)}.')


def _abandon(writer: Writer, jobs: list[Job], pid: int) -> None:
    """Runs when a checkpointer is collected, or at exit. A failure that nobody waited for must still be seen."""
    if os.getpid() != pid:
        return
    writer.lock.release()
    for job in jobs:
        if job.error is not None:
            logging.getLogger(__name__).error("%s", job.error)
