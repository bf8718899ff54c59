"""The loop's side of checkpointing: what it needs of a checkpointer, and when it saves."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Protocol

from treadle.trainloop.checks import check_count, check_number
from treadle.trainloop.resume import names
from treadle.trainloop.resume.best import BestKeeper
from treadle.trainloop.run import Run


class CheckpointerProtocol(Protocol):
    """What the trainer uses of `treadle.checkpointing.Checkpointer`, where each method is described.

    It also uses `monitor`, `is_among_best` and `check`, if the checkpointer has them.
    """

    @property
    def keep_steps(self) -> Collection[int]: ...
    @property
    def keep_last(self) -> int | None: ...
    def claim(self) -> None: ...
    def save(self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, float] | None = None) -> None: ...
    def snapshot(self, step: int, state: Mapping[str, Any]) -> None: ...
    def load(self, state: Mapping[str, Any], *, optional: Collection[str] = ()) -> int | None: ...
    def steps(self) -> Sequence[int]: ...
    def rewind(self, step: int) -> None: ...
    def poll(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...
    def add_listener(self, listener: Any) -> None: ...
    def remove_listener(self, listener: Any) -> None: ...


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
        self._every, self._every_s = every, every_s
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

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lock on the checkpoint folder. Leaving waits for any save that is under way."""
        self.checkpointer.claim()
        self.checkpointer.add_listener(self)
        try:
            with closing(self.checkpointer):
                yield
        finally:
            self.checkpointer.remove_listener(self)

    def load(self) -> bool:
        """Load the newest checkpoint, and return whether there is one. A callback that is not in it starts afresh."""
        self.saved_step = self.checkpointer.load(self._entries, optional=[*self._run.callbacks, names.SCALER])
        self._saved_at = time.monotonic()
        return self.saved_step is not None

    def after_step(self) -> None:
        """Request a checkpoint if one is due. The ranks' clocks differ, but one rank's request holds for all."""
        step = self._run.step
        self.checkpointer.poll()
        if (
            (self._every and step % self._every == 0)
            or step in self.checkpointer.keep_steps
            or (self._every_s is not None and time.monotonic() - self._saved_at >= self._every_s)
        ):
            self._run.request_checkpoint()
        if self.best is not None:
            self.best.save_if_best()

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
        self.checkpointer.snapshot(self._run.step, self._entries)

    def save(self) -> None:
        """Copy the state, to be written in the background. What was logged at this step goes along, for `keep_best`."""
        run, began = self._run, time.monotonic()
        run.fire("on_checkpoint_start")
        metrics = {name: value for name, value in run.logged.items() if run.logged_at.get(name) == run.step}
        self.checkpointer.save(run.step, self._entries, metrics=metrics or None)
        self.saved_step, self._saved_at = run.step, time.monotonic()
        run.checkpoint_stall_s += self._saved_at - began

    def rewind(self, last_good: int) -> None:
        """Load the newest checkpoint up to step `last_good`, and set aside the later ones."""
        self.checkpointer.wait()
        if not any(step <= last_good for step in self._run.ranks.broadcast(list(self.checkpointer.steps()))):
            raise ValueError(
                f"A rollback needs a checkpoint from step {last_good} or before, and there is none. "
                "Keep more of them, with keep_last."
            )
        self.checkpointer.rewind(last_good)
        self._run.logged_at.clear()
        self.load()

    def on_save_success(self, step: int) -> None:
        """Tell the callbacks that a checkpoint is durable. The checkpointer calls this, on the training thread."""
        self._run.fire("on_checkpoint_saved", step)
