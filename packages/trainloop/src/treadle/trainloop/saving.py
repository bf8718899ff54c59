"""The loop's side of checkpointing: what it needs of a checkpointer, and when it saves."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from treadle.trainloop.run import Run


class Checkpoints(Protocol):
    """What the trainer uses of `treadle.checkpointing.Checkpointer`, where each method is described."""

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
    """Saves and loads one run's entries, and tells its callbacks."""

    def __init__(
        self, checkpoints: Checkpoints, run: Run, entries: Mapping[str, Any], every: int | None, every_s: float | None
    ) -> None:
        if every is not None and every < 1:
            raise ValueError(f"checkpoint_every is {every}; it must be at least 1, or None.")
        if every_s is not None and not every_s >= 0:
            raise ValueError(f"checkpoint_every_s is {every_s}; it must be a number of seconds, or None.")
        self.checkpoints, self._run, self._entries = checkpoints, run, entries
        self._every, self._every_s = every, every_s
        self._saved_at = time.monotonic()
        self.saved_step: int | None = None
        if checkpoints.keep_last is not None:
            run.rollback_reach = (
                1 if checkpoints.keep_last == 1 else 1 + (checkpoints.keep_last - 1) * (every or math.inf)
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock. Leaving waits for the save under way."""
        self.checkpoints.claim()
        self.checkpoints.add_listener(self)
        try:
            yield
        finally:
            try:
                self.checkpoints.close()
            finally:
                self.checkpoints.remove_listener(self)

    def load(self) -> bool:
        """Load the newest checkpoint, if there is one. A callback that it knows nothing of starts afresh."""
        self.saved_step = self.checkpoints.load(self._entries, optional=[*self._run.callbacks, "scaler"])
        self._saved_at = time.monotonic()
        return self.saved_step is not None

    def after_step(self) -> None:
        """Request a checkpoint if one is due. Clocks differ, but one rank's request holds for all."""
        step = self._run.step
        self.checkpoints.poll()
        if (
            (self._every and step % self._every == 0)
            or step in self.checkpoints.keep_steps
            or (self._every_s is not None and time.monotonic() - self._saved_at >= self._every_s)
        ):
            self._run.request_checkpoint()

    def snapshot(self) -> None:
        """Let the checkpointer take a weights-only snapshot, if its schedule has one now."""
        self.checkpoints.snapshot(self._run.step, self._entries)

    def save(self) -> None:
        """Returns once the state is copied. What was logged at this step is what a checkpointer can rank it by."""
        run, began = self._run, time.monotonic()
        run.fire("on_checkpoint_start")
        metrics = {name: value for name, value in run.logged.items() if run._logged_at.get(name) == run.step}
        self.checkpoints.save(run.step, self._entries, metrics=metrics or None)
        self.saved_step, self._saved_at = run.step, time.monotonic()
        run.checkpoint_stall_s += self._saved_at - began

    def rewind(self, last_good: int) -> None:
        """Load the newest checkpoint up to step `last_good`, and set aside the later ones."""
        self.checkpoints.wait()
        if not any(step <= last_good for step in self._run.ranks.broadcast(list(self.checkpoints.steps()))):
            raise ValueError(
                f"A rollback needs a checkpoint from step {last_good} or before, and there is none. "
                "Keep more of them, with keep_last."
            )
        self.checkpoints.rewind(last_good)
        self._run._logged_at.clear()
        self.load()

    def on_save_success(self, step: int) -> None:
        """The checkpointer calls it, on the training thread."""
        self._run.fire("on_checkpoint_saved", step)
