import contextlib
import json
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import torch

from treadle.checkpointing.arguments import check_integer, check_metrics, check_state, check_steps, check_timeout
from treadle.checkpointing.branch.parent import Parent, branch_from
from treadle.checkpointing.errors import CheckpointError, CheckpointWarning, UnstorableError, reading_into_memory
from treadle.checkpointing.format.codec import EncodedEntry
from treadle.checkpointing.format.manifest import Manifest
from treadle.checkpointing.format.names import CHECKPOINT, EVENTS, FOLDER_NAME, SNAPSHOT, folder_name
from treadle.checkpointing.listeners import Listeners
from treadle.checkpointing.load.apply import ChangedMeanwhileError, apply_states, fit_states
from treadle.checkpointing.load.assemble import gc_paused
from treadle.checkpointing.load.search import read_newest
from treadle.checkpointing.load.states import StateReader
from treadle.checkpointing.ranks import DEFAULT_TIMEOUT_S, GlooGroups, RankGroup
from treadle.checkpointing.save import ending
from treadle.checkpointing.save.retention import Retention
from treadle.checkpointing.save.sharing import Division, find_holders
from treadle.checkpointing.save.staging import HostBuffer, copying_into_memory, stage
from treadle.checkpointing.save.writer import CheckpointWriter, PendingSave
from treadle.checkpointing.state.entry import Entry
from treadle.checkpointing.state.notes import note_start, take_notes
from treadle.checkpointing.state.trees import as_tuple
from treadle.checkpointing.storage.location import Location, open_storage

T = TypeVar("T")


class Checkpointer:
    """Saves checkpoints to one folder in the background, and loads them back.

    The methods take a `state`, which is a dict from entry names to the things to save. An entry is an object with
    `state_dict` and `load_state_dict`, a tensor, a NumPy array, a random generator or a plain value.

    Use a checkpointer from one thread. As a context manager, it calls `close` at the end of the block. Under
    `torch.distributed`, the methods `save`, `snapshot`, `check`, `load`, `branch`, `best_step`, `claim` and `rewind`
    are collective: every rank must call them, in the same order.

    A checkpoint is kept if any of the `keep_` arguments selects it. The others are deleted once a newer checkpoint is
    durable. Steps and counts are whole numbers below 2**63.

    Args:
        folder: A path, or an fsspec URL such as "s3://bucket/run". Nothing is written before `claim` or `save`.
        keep_last: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also keep the checkpoints whose step is a multiple of this number. It causes no saves, so with a
            `Trainer` make it a multiple of `checkpoint_every`.
        keep_steps: Also keep the checkpoints of these steps, of which there may be up to a million.
        keep_best: Also keep this many checkpoints with the best value of `monitor`. The earlier step wins a tie. A
            checkpoint whose value is missing or NaN is not ranked.
        monitor: The metric that `keep_best` ranks by, which is a key of the `metrics` given to `save`. Give both
            `keep_best` and `monitor`, or neither.
        mode: Whether a lower ("min") or a higher ("max") value of `monitor` is better.
        snapshot_every: The number of steps between snapshots, which hold only weights. None writes no snapshots.
        snapshot_entries: The entries that a snapshot holds. Names that the state lacks are skipped.
        keep_snapshots: How many of the newest snapshots to keep. None keeps all.
        collective: False makes this process save and load alone, even though a process group exists.
        storage_options: Keyword arguments for the fsspec file system of a URL, such as `endpoint_url` for S3.
        timeout_s: How many seconds a rank waits for another rank that has stopped answering. A rank that is still
            reading or writing gets an hour more. The default is the `Trainer`'s `timeout_s`, or else 30 minutes.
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
        timeout_s: float | None = None,
    ) -> None:
        counts = {"keep_last": keep_last, "keep_every": keep_every, "snapshot_every": snapshot_every}
        for name, count in (counts | {"keep_snapshots": keep_snapshots}).items():
            if count is not None:
                check_integer(name, count, least=1)
        if (check_integer("keep_best", keep_best) > 0) != (monitor is not None):
            raise ValueError("keep_best and monitor go together: give both or neither.")
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
        steps = check_steps("keep_steps", keep_steps)
        self._retention = Retention(keep_last, keep_every, steps, best=keep_best, metric=monitor, mode=mode)
        self._snapshot_every, self._snapshot_entries = snapshot_every, as_tuple(snapshot_entries)
        self._storage, self._storage_options = open_storage(folder, storage_options), storage_options
        if FOLDER_NAME.fullmatch(self.folder.rpartition("/")[2]):  # `load` would find nothing in it, and start afresh.
            raise ValueError(f"{folder} is one checkpoint. Give the folder above it, and `step=` to `load`.")
        retention = {CHECKPOINT: self._retention, SNAPSHOT: Retention(keep_snapshots)}
        self._writer = CheckpointWriter(self._storage, retention)
        self._pruner = self._writer.pruners[CHECKPOINT]
        self._timeout_s = None if timeout_s is None else check_timeout(timeout_s)
        self._groups = GlooGroups(collective=collective, timeout_s=self._timeout_s or DEFAULT_TIMEOUT_S)
        self._listeners = Listeners()
        self._buffers: dict[str, dict[str, HostBuffer]] = {CHECKPOINT: {}, SNAPSHOT: {}}
        self._pending: list[PendingSave] = []
        self._last_metrics: dict[int, Mapping[str, float]] = {}  # By the one step that was last saved or loaded.
        self._mixed: set[str] = set()  # The entries that a failed load could not put back.
        weakref.finalize(self, _on_collected, self._writer, self._pending, os.getpid())

    @property
    def folder(self) -> str:
        """The absolute path or the URL of the folder."""
        return self._storage.locate()

    @property
    def keep_last(self) -> int | None:
        """How many of the newest checkpoints are kept, or None for all."""
        return self._retention.last

    @property
    def keep_every(self) -> int | None:
        """The number whose multiples are always kept, if they are saved. None means that there is no such rule."""
        return self._retention.every

    @property
    def keep_steps(self) -> frozenset[int]:
        """The steps whose checkpoints are always kept. The training loop must save at those steps itself."""
        return self._retention.steps

    @property
    def monitor(self) -> str | None:
        """The metric by which `keep_best` ranks the checkpoints, or None."""
        return self._retention.metric

    @property
    def mode(self) -> str:
        """Whether a lower ("min") or a higher ("max") value of `monitor` is better."""
        return self._retention.mode

    @property
    def snapshot_every(self) -> int | None:
        """The steps between snapshots, or None if there are none."""
        return self._snapshot_every

    def set_default_timeout(self, timeout_s: float) -> None:
        """Set the timeout in seconds, unless the constructor was given one. `Trainer` calls this with its own."""
        self._groups.timeout_s = self._timeout_s or check_timeout(timeout_s)

    def best_step(self) -> int | None:
        """Return the step of the checkpoint with the best value of `monitor`, or None if no checkpoint has a value.

        This waits for unfinished saves, and then reads the folder again. It is collective.

        Raises:
            ValueError: The checkpointer was built without `keep_best` and `monitor`.
        """
        if self.monitor is None:
            raise ValueError("To find the best checkpoint, the Checkpointer needs keep_best, monitor and mode.")
        self._finish_together(lambda save: True)
        step: int | None = self._ranks.on_first(self._pruner.best_step)
        return step

    def is_among_best(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Return whether `keep_best` would keep a checkpoint of `step` that has these metrics.

        Call this after a validation, to save only when the result is one of the best. Unfinished saves count, and
        are not waited for. The call is not collective, so on several ranks, broadcast the answer of rank 0.
        """
        saves = (save for save in self._pending if save.kind == CHECKPOINT and save.error is None)
        unwritten = {save.step: self._retention.score(save.metrics) for save in saves}
        return self._pruner.is_among_best(check_integer("step", step), metrics, unwritten)

    def save(self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, float] | None = None) -> None:
        """Copy `state` into host memory, and write the copy in the background.

        Training may go on as soon as this returns. The call first waits for the previous save. It is collective.

        Args:
            step: The checkpoint's step. An existing checkpoint of this step is replaced, and the old or the new one
                can be loaded at every moment.
            state: The entries to save, by name.
            metrics: Numbers to store with the checkpoint, for `keep_best` and `treadle-checkpoint list`. If this step
                was just saved or loaded, None keeps all its metrics, and a dict that lacks `monitor` keeps that one.

        Raises:
            CheckpointError: The previous save failed, or host memory ran out.
            FolderInUseError: Another job is writing to the folder.
            TypeError: The state holds a value that only pickle could store. The error is also a `ValueError`.
        """
        step = check_integer("step", step)
        # A snapshot of this same step has buffers of its own, so there is no need to wait for it.
        self._finish_together(lambda save: save.kind == CHECKPOINT or save.step != step)
        earlier = self._last_metrics.get(step, {})
        values = {name: value for name, value in earlier.items() if metrics is None or name == self.monitor}
        values |= check_metrics(metrics or {})
        self._save(PendingSave(CHECKPOINT, step, values), state)
        self._last_metrics = {step: values}

    def snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        """Save the `snapshot_entries` of `state` if `step` is a multiple of `snapshot_every`, and else do nothing.

        You can call this after every step. A snapshot is written in the background, to a folder `snapshot_<step>`.
        `load` never resumes from one, but `read_checkpoint` and `load_weights` can read it. The call is collective.
        """
        if self._snapshot_every is None or check_integer("step", step) % self._snapshot_every:
            return
        chosen = {name: state[name] for name in self._snapshot_entries if name in state}
        if not chosen:
            raise ValueError(f"snapshot_entries is {self._snapshot_entries}, but the state has only {tuple(state)}.")
        self._finish_together(lambda save: save.kind == SNAPSHOT)
        self._save(PendingSave(SNAPSHOT, check_integer("step", step), {}), chosen)

    def _save(self, save: PendingSave, state: Mapping[str, Any]) -> None:
        """Take the state, encode it and copy it, all while the caller waits. Then hand the copy to the writer."""
        check_state(state)
        ranks, writer_ranks = self._groups.get()
        tell = self._listeners.tell if save.kind == CHECKPOINT else lambda *_: None
        try:
            with ranks.together(then=lambda _: self._writer.claim(), slow=True) as claimed:
                tell("on_save_start", save.step)
                if mixed := sorted(self._mixed & state.keys()):
                    raise CheckpointError(f"A failed load may have left {mixed[0]!r} half restored. Load it first.")
            with ranks.together(then=find_holders) as summarized, torch.no_grad():
                entries, encoded = _encode(state, save.step, self._listeners)
                sees_folder = ranks.rank == 0 or self._writer.lock.has_token(claimed.answer)
                division = Division(encoded, entries, ranks, sees_folder=sees_folder)
                summarized.report = (save.step, division.summary())
            with torch.no_grad(), copying_into_memory(self._storage.locate(save.name)):
                division.divide(summarized.answer)
            with ranks.together(), torch.no_grad(), copying_into_memory(self._storage.locate(save.name)):
                division.warn_of_different_copies()
                save.parts = stage(encoded, division, take_notes(state), self._buffers[save.kind], ranks)
        except Exception as error:
            tell("on_save_failure", save.step, error)
            raise
        save.checkpointer = self
        self._writer.start(save, writer_ranks, self._pending)
        tell("on_save_copied", save.step)

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise the error that `save` would raise if `state` cannot be stored, without copying or writing anything.

        Call this before the first step, so that the error does not wait for the first save. It is collective.
        Listeners get no events. If the state is refused as it is, their `adapt_save` is applied, with step 0, and
        the result is checked instead.
        """
        check_state(state)

        def encode(listeners: Listeners) -> None:
            with self._ranks.together(then=find_holders) as checked, torch.no_grad():
                entries, encoded = _encode(state, 0, listeners)
                checked.report = (0, Division(encoded, entries, self._ranks).summary())

        try:
            encode(Listeners())
        except (UnstorableError, CheckpointError):
            with self._ranks.together(then=any) as adapting:
                adapting.report = self._listeners.have("adapt_save")
            if not adapting.answer:
                raise
            encode(self._listeners)

    @gc_paused()
    def load(self, state: Mapping[str, Any], *, step: int | None = None, optional: Collection[str] = ()) -> int | None:
        """Restore `state` from the newest undamaged checkpoint, or from the checkpoint of `step`.

        Entries are loaded in the order of `state`, and the checkpoint's other entries are not read. Objects, tensors,
        arrays, generators, dicts, lists, sets and deques are restored in place. Any other value is replaced in
        `state`. If loading fails, every entry gets its previous state back. The call is collective.

        Args:
            state: The entries to restore, by name.
            step: Load exactly this step. There is then no falling back to an earlier checkpoint.
            optional: The names of entries to leave unchanged if the checkpoint lacks them.

        Returns:
            The step that was restored, or None if the folder has no checkpoint.

        Raises:
            CheckpointError: `step` has no checkpoint, or the checkpoint lacks an entry that is not `optional`.
            DamagedCheckpointError: Every checkpoint is damaged, or the checkpoint of `step` is.
            NewerFormatError: A later release wrote the checkpoint.
            ValueError: An optimizer has other parameters than the saved one, or a tensor has another shape.
        """
        check_state(state)
        only = None if step is None else folder_name(CHECKPOINT, check_integer("step", step))
        manifest = self._restore(state, partial(self._load, state, only, optional))
        if manifest is None:
            return None
        self._last_metrics = {manifest.step: manifest.metrics}
        self._listeners.tell("on_load", manifest.step)
        return manifest.step

    def _load(
        self, state: Mapping[str, Any], only: str | None, optional: Collection[str], defer: bool
    ) -> Manifest | None:
        ranks = self._ranks
        reader = StateReader(state, ranks, defer=defer, keep_first_module=True)
        if (loaded := read_newest(self._storage, reader.read, ranks, only, self._pruner.damaged)) is None:
            return None
        manifest = loaded.checkpoint.manifest
        with ranks.together():
            loaded.states = self._listeners.adapt("adapt_load", manifest.step, loaded.states)
            fit_states(loaded, optional, adapted=self._listeners.have("adapt_load"))
        with reading_into_memory(loaded.checkpoint.path):
            apply_states(loaded, ranks, self._mixed)
        return manifest

    @gc_paused()
    def branch(self, source: Location, state: Mapping[str, Any]) -> Parent:
        """Restore `state` from a checkpoint of another run, in order to start a new run from it.

        Unlike `load`, this gives an optimizer only its per-parameter state, such as Adam's moments. The optimizer
        keeps its own parameter groups, learning rates and other settings. Nothing is written, and if the call fails,
        every entry gets its previous state back. Listeners get only `adapt_load`. The call is collective.

        Args:
            source: One checkpoint, a folder of checkpoints, or a run folder that contains `checkpoints`. From a folder,
                the newest undamaged checkpoint is taken. A URL with the same scheme as `folder` is opened with this
                checkpointer's `storage_options`.
            state: The entries to restore. Both `state` and the source must have the entry "model". Any other entry that
                the source lacks is left unchanged.

        Returns:
            The checkpoint that was read, with notes on what could not be carried over. Show the notes to the user.

        Raises:
            CheckpointError: `source` holds no usable checkpoint.
            ValueError: The stored weights do not fit the model. The message names the keys.
        """
        check_state(state)
        is_same_store = os.fspath(source).partition("://")[0] == self.folder.partition("://")[0]
        options = self._storage_options if is_same_store else None
        attempt = partial(branch_from, source, options, state, self._listeners, self._ranks, self._mixed)
        return self._restore(state, attempt)

    def _restore(self, state: Mapping[str, Any], attempt: Callable[[bool], T]) -> T:
        """Run a load or a branch. `attempt` is told whether it may leave the reading of large tensors until last."""
        self._finish_together(lambda save: True)
        note_start(state)
        # A live run may prune the checkpoint between the check and the reading. That attempt is undone, and the next
        # reads everything first.
        with contextlib.suppress(ChangedMeanwhileError):
            return attempt(not self._listeners.read_tensors())
        return attempt(False)

    def steps(self) -> list[int]:
        """Return the steps of the completely written checkpoints, in ascending order. Their files are not verified."""
        return self._storage.published_steps(CHECKPOINT)

    def claim(self) -> None:
        """Lock the folder for writing, and remove the unfinished files of a killed job. The call is collective.

        The first `save` does this too. Call it at the start to learn at once that the folder is taken.

        Raises:
            FolderInUseError: Another job is writing to the folder.
        """
        self._ranks.on_first(self._writer.claim)

    def rewind(self, step: int) -> None:
        """Rename the checkpoints and snapshots after `step` to `<name>.rewound`, so that `load` ignores them.

        Call this when you go on training from an earlier step. Nothing is deleted. The call is collective.
        """
        step = check_integer("step", step)
        self._finish_together(lambda save: True)
        self._ranks.on_first(lambda: self._writer.rewind(step))
        self._last_metrics = {last: metrics for last, metrics in self._last_metrics.items() if last <= step}
        if self._ranks.rank != 0:
            self._pruner.reset()

    def log_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Append each event to `events.jsonl` in the folder, as one line of JSON.

        Call this only on rank 0, after `claim`. Neither pruning nor `rewind` changes the file.
        """
        self._storage.append_lines(EVENTS, "".join(f"{json.dumps(event, default=str)}\n" for event in events).encode())

    def poll(self) -> None:
        """Call the listeners' `on_save_success` or `on_save_failure` for each background write that has ended.

        This never blocks. A failed write is not raised here, but by the next `save`, `load`, `wait` or `close`.
        """
        for save in tuple(self._pending):
            if save.listeners_told or not save.done.is_set():
                continue
            save.listeners_told = True
            if save.kind == CHECKPOINT and save.error is None:
                self._listeners.tell("on_save_success", save.step)
            elif save.kind == CHECKPOINT:
                self._listeners.tell("on_save_failure", save.step, save.error)
            if save.warning is not None:
                warnings.warn(save.warning, CheckpointWarning, stacklevel=2)

    def wait(self) -> None:
        """Block until every checkpoint and snapshot that was started is durable. The call is not collective.

        Raises:
            CheckpointError: A background write failed. Each failure is raised once. If only some ranks have caught it
                here, the next collective call raises it on all ranks.
        """
        self._finish(lambda save: True)

    def close(self) -> None:
        """Call `wait`, then release the folder's lock and the host memory that saves use.

        The call is not collective, and the checkpointer can be used again afterwards.
        """
        try:
            self.wait()
        finally:
            if all(save.done.is_set() for save in self._pending):
                self._writer.lock.release()
                for buffers in self._buffers.values():
                    buffers.clear()

    def add_listener(self, listener: object) -> None:
        """Add an object that is told about saves and loads, and that may change what is saved or loaded.

        The listener needs only the methods that it uses. They are always called on the caller's thread.

        | method | when it is called |
        |---|---|
        | `on_save_start(step)` | before the state is copied |
        | `on_save_copied(step)` | after the state is copied |
        | `on_save_success(step)` | at the first `poll`, `save`, `wait` or `close` after the checkpoint is durable |
        | `on_save_failure(step, error)` | likewise after a failed write, or at once if the copy fails |
        | `on_load(step)` | after `load` has restored every entry |
        | `adapt_save(step, states)` | before a checkpoint or a snapshot is copied |
        | `adapt_load(step, states)` | before `load` or `branch` restores the entries |

        A snapshot calls only `adapt_save`.

        `states` is a dict with each entry's state. An `adapt_` method may change that dict, or return another. The
        tensors that `adapt_save` gets are the live ones, so replace them and never write to them.

        For `adapt_load`, the whole state is read into memory. A listener that only renames, moves or drops tensors
        can avoid that with the attribute `reads_tensors = False`. It then gets a placeholder with `shape` and `dtype`
        for each large tensor.
        """
        self._listeners.add(listener)

    def remove_listener(self, listener: object) -> None:
        """Stop calling a listener that `add_listener` added."""
        self._listeners.remove(listener)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.close()
        except OSError as failure:
            if error is None:
                raise
            error.add_note(str(failure))  # The exception that ended the block is the one to show.

    @property
    def _ranks(self) -> RankGroup:
        return self._groups.get()[0]

    def _finish_together(self, wanted: Callable[[PendingSave], bool]) -> None:
        """Wait for the `wanted` saves, and raise a failure on every rank or on none.

        A rank that has caught the failure in `wait` or `close` would otherwise go on alone, and wait for the others.
        """
        with self._ranks.together():
            self._finish(wanted)

    def _finish(self, wanted: Callable[[PendingSave], bool]) -> None:
        """Wait for the `wanted` saves, and raise the first failure among them."""
        saves = [save for save in self._pending if wanted(save)]
        for save in saves:
            save.done.wait()
        self.poll()
        self._pending[:] = [save for save in self._pending if save not in saves]
        ending.unheard.difference_update(saves)
        if failures := [save.error for save in saves if save.error is not None]:
            for later in failures[1:]:
                failures[0].add_note(str(later))
            raise failures[0]


def _encode(state: Mapping[str, Any], step: int, listeners: Listeners) -> tuple[list[Entry], dict[str, EncodedEntry]]:
    """Take each object's state, let the listeners adapt it, and split it into JSON and tensors."""
    entries = [Entry(state, name) for name in state]
    states = listeners.adapt("adapt_save", step, {entry.name: entry.state for entry in entries})
    return entries, {name: EncodedEntry(name, value) for name, value in states.items()}


def _on_collected(writer: CheckpointWriter, saves: list[PendingSave], pid: int) -> None:
    """Release the lock when a checkpointer is collected or at exit. Log a failure that would not show until then."""
    if os.getpid() != pid:
        return
    writer.lock.release()
    for save in saves:
        if save.error is not None and not ending.has_begun:
            logging.getLogger(__name__).error("%s", save.error)
