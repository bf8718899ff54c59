"""The loop's side of checkpointing: what it needs of a checkpointer, and when it saves."""

import math
import os
import time
import warnings
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, Protocol

from treadle.trainloop.checks import check_count, check_number
from treadle.trainloop.resume import names
from treadle.trainloop.resume.best import BestKeeper
from treadle.trainloop.resume.events import EventLog
from treadle.trainloop.resume.frozen import FillInFrozen, LeaveOutFrozen, check_frozen
from treadle.trainloop.run import Run, logged_now


class CheckpointerProtocol(Protocol):
    """What `Trainer` needs of a checkpointer. `treadle.checkpointing.Checkpointer` is the ready-made one.

    To write your own, subclass this protocol and implement `save`, `load`, `steps` and `rewind`. The other members
    have defaults that do nothing. A class that does not subclass it works too, but must then define all eleven methods
    and both properties. With several ranks, every rank has a checkpointer and calls its methods.

    The following members are optional. The trainer uses each one only if the checkpointer has it.

    - A keyword argument `step` of `load`, to load the checkpoint of that step. `restore(step)`, `restore("best")` and
      `replay` need it, and so does a rollback with `save_frozen=False`.
    - `best_step()` returns the step of the best checkpoint, or None. `restore("best")` needs it.
    - `monitor`, `mode` and `is_among_best(step, metrics)`. Rank 0 calls the method when the metric named `monitor` has
      a new value, and the trainer saves a checkpoint if it returns True. `mode` is `"min"` or `"max"`.
    - `branch(source, state)` loads another run's checkpoint. It returns an object with that checkpoint's `path` and
      `step`, the names of the loaded `entries`, and a list of `notes` for the user. `fit(start_from=...)` needs it.
    - `check(state)` raises if the state could not be saved. It is called after the first step, and if it raises, the
      trainer tries a real save.
    - `log_events(events)` stores a list of JSON records, such as starts and skipped steps. Only rank 0 calls it.
    - `set_default_timeout(timeout_s)` is given the trainer's `timeout_s`.
    - `keep_every` is the number of steps between checkpoints that are kept for good, or None. The trainer warns if
      its `checkpoint_every` does not save at all of those steps.
    - `snapshot_every` is the number of steps between snapshots, or None for no snapshots. With it, the trainer
      switches a schedule-free optimizer to its averaged weights only when a snapshot is due.
    """

    @property
    def keep_steps(self) -> Collection[int]:
        """Further steps at which the trainer must save. By default there are none."""
        return ()

    @property
    def keep_last(self) -> int | None:
        """How many of the newest checkpoints are kept, or None for all, which is the default.

        The trainer deletes nothing. It uses this number to tell callbacks how far back a rollback can go. Override it
        with a property or a class attribute.
        """
        return None

    @abstractmethod
    def save(self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, float] | None = None) -> None:
        """Save a checkpoint of `step`, replacing any earlier one of the same step.

        Training continues when this returns, so write or copy the state first. A checkpoint must become visible to
        `load` and `steps` only once it is complete.

        Args:
            step: The number of steps done.
            state: Objects with `state_dict` and `load_state_dict`, by entry name. If an object has `per_rank = True`,
                its state differs between ranks, and each rank must get its own state back.
            metrics: The values that were logged at this step, or None if there are none.
        """

    @abstractmethod
    def load(self, state: Mapping[str, Any], *, optional: Collection[str] = ()) -> int | None:
        """Load the newest checkpoint into the objects of `state`, in the order of the mapping.

        Args:
            state: Objects with `load_state_dict`, by entry name. Only `replay`, `restore("best")` and a rollback with
                `save_frozen=False` also pass a plain dict as an entry, which is to be updated in place.
            optional: The names of entries to leave as they are if the checkpoint lacks them.

        Returns:
            The checkpoint's step, or None if there is no checkpoint.
        """

    @abstractmethod
    def steps(self) -> Sequence[int]:
        """Return the steps that have a complete checkpoint, in ascending order."""

    @abstractmethod
    def rewind(self, step: int) -> None:
        """Discard or set aside the checkpoints after `step`, so that `load` ignores them. A rollback calls this."""

    def claim(self) -> None:
        """Prepare to write, for example by taking a lock. `fit` calls this before it loads."""
        return

    def snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        """Write a weights-only snapshot, if you want one of this step. It is called after every step."""
        return

    def poll(self) -> None:
        """Tell the listeners of background saves that have ended. It is called after every step, and must not block."""
        return

    def wait(self) -> None:
        """Block until every background save is complete, and raise if one has failed."""
        return

    def close(self) -> None:
        """Wait for background saves, and release what `claim` took. A later `fit` may use the object again."""
        return

    def add_listener(self, listener: Any) -> None:
        """Register an object that wants to hear of saves. There may be several, and each may lack any method below.

        Once a checkpoint is complete, call `listener.on_save_success(step)` on the training thread. Otherwise callbacks
        never get `on_checkpoint_saved`.

        `save_frozen=False` and `branch` also need `listener.adapt_save(step, states)` before a save, and
        `listener.adapt_load(step, states)` before the loaded states are applied. `states` is a dict of each entry's
        state dict, which the listener changes in place. Make both calls or neither. With neither, frozen weights are
        saved too.
        """
        return

    def remove_listener(self, listener: Any) -> None:
        """Stop calling a listener that `add_listener` registered."""
        return


class Saver:
    """Saves and loads the entries of one run, and tells its callbacks."""

    def __init__(
        self,
        checkpointer: CheckpointerProtocol,
        run: Run,
        entries: Mapping[str, Any],
        every: int | None,
        every_s: float | None,
        validate_every: int | str | None,
    ) -> None:
        if every is not None:
            check_count("checkpoint_every", every, most=math.inf)
        if every_s is not None:
            check_number("checkpoint_every_s", every_s, most=math.inf)
        self.checkpointer, self._run, self._entries = checkpointer, run, entries
        if hasattr(checkpointer, "set_default_timeout"):
            checkpointer.set_default_timeout(run.ranks.timeout_s)
        self._every, self._every_s = every, every_s
        self._schedule_free = run.weight_switch.schedule_free
        self._frozen = None if run.saves_frozen else LeaveOutFrozen(run)
        self._events = EventLog(checkpointer.log_events) if hasattr(checkpointer, "log_events") else None
        self._saved_at = time.monotonic()
        self.saved_step: int | None = None  # The step that was last saved or loaded, if any.
        monitor = getattr(checkpointer, "monitor", None)
        can_rank = isinstance(monitor, str) and hasattr(checkpointer, "is_among_best")
        self.best = BestKeeper(checkpointer, str(monitor), run) if can_rank else None
        if checkpointer.keep_last is not None:
            older, steps_between = checkpointer.keep_last - 1, every or math.inf
            if can_rank and isinstance(validate_every, int):  # Each may be saved, and push out an older checkpoint.
                steps_between = min(steps_between, validate_every)
            run.rollback_reach = 1 + older * steps_between if older else 1
        self._warn_of_unsaved_milestones()

    def _warn_of_unsaved_milestones(self) -> None:
        """`keep_every` only keeps what is saved, and saves by the clock hardly ever fall on its steps."""
        keep_every = getattr(self.checkpointer, "keep_every", None)
        if self._run.is_main and isinstance(keep_every, int) and (self._every is None or keep_every % self._every):
            warnings.warn(
                f"keep_every={keep_every} keeps only checkpoints that are saved, and checkpoint_every={self._every} "
                f"does not save at step {keep_every}. Set checkpoint_every to {keep_every}, or to a divisor of it.",
                stacklevel=4,
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lock on the checkpoint folder. Leaving waits for any save that is under way."""
        self.checkpointer.claim()
        with ExitStack() as on_exit:
            for listener in filter(None, (self, self._frozen)):
                on_exit.enter_context(self.listening(listener))
            on_exit.enter_context(closing(self.checkpointer))
            self._run.event_log = self._events
            on_exit.callback(setattr, self._run, "event_log", None)
            on_exit.callback(self.flush_events)
            try:
                yield
            except Exception as error:
                self._run.log_event("error", error=f"{type(error).__name__}: {error}")
                raise

    def load(self, step: int | None = None) -> bool:
        """Load the newest checkpoint, or that of `step`. Return whether there is one.

        A callback that is not in it starts afresh.
        """
        optional = [*self._run.callbacks, names.SCALER, names.TRAINING_WEIGHTS]
        with self._loading():
            self.saved_step = self._load(self._entries, step, optional)
        self._saved_at = time.monotonic()
        return self.saved_step is not None

    def load_parent(self, source: str | os.PathLike[str]) -> Any:
        """Load what a branch takes of another run's checkpoint, and return the checkpointer's `Parent`."""
        afresh = [name for name, callback in self._run.callbacks.items() if callback.per_run]
        entries = {
            name: entry
            for name, entry in self._entries.items()
            if name not in afresh and name.partition(".")[0] != names.SCHEDULER
        }
        with self._loading():
            return self._optional_method("branch", "start_from")(source, entries)

    def read_trainer_state(self, step: int | None = None) -> dict[str, Any]:
        """Return the entry "trainer" of the newest checkpoint, or that of `step`, and load nothing."""
        entries: dict[str, dict[str, Any]] = {names.TRAINER: {}}
        self._load(entries, step)
        return entries[names.TRAINER]

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, alike on every rank."""
        self.checkpointer.wait()
        return self._run.ranks.broadcast(list(self.checkpointer.steps()))

    def best_step(self) -> int:
        """Return the step of the checkpoint that `keep_best` ranks first."""
        step: int | None = self._optional_method("best_step", 'restore("best")')()
        if step is None:
            raise ValueError(f"No checkpoint has a value of {getattr(self.checkpointer, 'monitor', 'the monitor')!r}.")
        if self.best is not None and (saved := self.read_trainer_state(step).get(names.RANKED_BY)):
            self.best.check_mode(saved, "the run that saved them")
        return step

    def flush_events(self) -> None:
        if self._events is not None:
            self._events.flush()

    def after_step(self) -> None:
        """Request a checkpoint if one is due. The ranks' clocks differ, but one rank's request holds for all."""
        self.checkpointer.poll()
        if self._events is not None:
            self._events.flush_if_due()
        if self._is_due(self._run.step):
            self._run.request_checkpoint()
        if self.best is not None:
            self.best.save_if_best()

    def may_save(self, step: int) -> bool:
        """Tell whether `after_step` may request a checkpoint that must be of this very step."""
        return self.best is not None or self._is_due(step)

    def _is_due(self, step: int) -> bool:
        return (
            bool(self._every and step % self._every == 0)
            or step in self.checkpointer.keep_steps
            or (self._every_s is not None and time.monotonic() - self._saved_at >= self._every_s)
        )

    def check(self) -> None:
        """Find out now if the state cannot be stored, and not at the first save, which may be hours away."""
        try:
            if hasattr(self.checkpointer, "check"):
                self.checkpointer.check(self._entries)
        except Exception:
            # A callback may get its state ready only in `on_checkpoint_start`, so a real save has the last word.
            self._run.request_checkpoint()

    def snapshot(self) -> None:
        """Let the checkpointer take a weights-only snapshot, if its schedule has one now."""
        step = self._run.step
        if not self._schedule_free.optimizers:
            self.checkpointer.snapshot(step, self._entries)
            return
        every = getattr(self.checkpointer, "snapshot_every", 1)
        if every is not None and step % every == 0:  # Switching the optimizers takes time, so ask first.
            with self._schedule_free.evaluating():
                self.checkpointer.snapshot(step, self._entries)

    def save(self) -> None:
        """Copy the state, to be written in the background. What was logged at this step goes along, for `keep_best`."""
        run, began = self._run, time.monotonic()
        run.fire("on_checkpoint_start")
        self.flush_events()
        with self._schedule_free.evaluating():
            self.checkpointer.save(run.step, self._entries, metrics=logged_now(run) or None)
        self.saved_step, self._saved_at = run.step, time.monotonic()
        run.checkpoint_stall_s += self._saved_at - began

    def rewind(self, last_good: int) -> None:
        """Load the newest checkpoint up to step `last_good`, and set aside the later ones."""
        if not (earlier := [step for step in self.steps() if step <= last_good]):
            raise ValueError(
                f"A rollback needs a checkpoint from step {last_good} or before, and there is none. "
                "Keep more of them, with keep_last."
            )
        if self._frozen is not None:  # Find out before the later checkpoints are set aside.
            check_frozen(self._run.model, earlier[-1], self.read_trainer_state(earlier[-1]))
        self.checkpointer.rewind(last_good)
        self._run.logged_at.clear()
        self.load()

    def on_save_success(self, step: int) -> None:
        """Tell the callbacks that a checkpoint is durable. The checkpointer calls this, on the training thread."""
        self._run.fire("on_checkpoint_saved", step)

    def _load(self, entries: Mapping[str, Any], step: int | None, optional: Collection[str] = ()) -> int | None:
        at_step = {} if step is None else {"step": step}  # A checkpointer of the user's own need not take that.
        return self.checkpointer.load(entries, optional=optional, **at_step)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        if self._frozen is not None:
            self._frozen.note_start()
        # Release 0.1 added one listener only, and a checkpointer written for it may have no room for a second. One with
        # `branch` is known to call `adapt_load`, so it can fill in the weights that another script has left out.
        adapts = self._frozen is not None or hasattr(self.checkpointer, "branch")
        filling_in = self.listening(FillInFrozen(self._run.model, self._frozen)) if adapts else nullcontext()
        with self._schedule_free.loading(), filling_in:
            yield

    @contextmanager
    def listening(self, listener: object) -> Iterator[None]:
        """Have the checkpointer call a listener for as long as the context lasts."""
        self.checkpointer.add_listener(listener)
        try:
            yield
        finally:
            self.checkpointer.remove_listener(listener)

    def _optional_method(self, name: str, needed_for: str) -> Any:
        if not hasattr(self.checkpointer, name):
            raise TypeError(f"{needed_for} needs a checkpointer with `{name}`, as treadle-checkpointing's has.")
        return getattr(self.checkpointer, name)
