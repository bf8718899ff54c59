"""`Trainer.replay`: making a run's steps again, up to one that the user wants to look at."""

import math
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from treadle.trainloop.loop import Loop
from treadle.trainloop.model.modes import start_training
from treadle.trainloop.resume import names
from treadle.trainloop.resume.losses import Losses
from treadle.trainloop.resume.saver import Saver
from treadle.trainloop.resume.settings import batch_settings, differences


class ReplayedBatches(list[Any]):
    """The list of this rank's batches in one step, as `Trainer.replay` returns it.

    Attributes:
        indices: For each batch, the dataset index of each of its samples. For a `Mix`, an index is a pair: the number
            of the dataset, and the index in that dataset. It is None unless the data is a `Loader` over a map-style
            dataset.
    """

    indices: list[list[Any]] | None = None


class Record:
    """What a run's checkpoints say of its way to `step`, as it went after that many `rollbacks`, or after all.

    Attributes:
        start: The checkpoint to train from, or None if none is early enough. `oldest` is the first that there is.
        dropped: The global batches that rollbacks had ruled out by then.
        settings: Those that decided the step's batches. `changed_at` is the step count when they began to hold.
        steps: With `epochs`, the budget.
        losses: By step, those that are known of the steps on the way.
    """

    def __init__(self, saver: Saver, step: int, rollbacks: int | None) -> None:
        if not (saved := saver.steps()):
            raise ValueError("There is no run to replay: the checkpointer's folder has no checkpoint.")
        newest = saver.read_trainer_state()
        self.is_branch = bool(newest.get(names.PARENT))

        history = newest.get(names.ROLLBACK_HISTORY, [])
        if rollbacks is not None and rollbacks > len(history):
            raise ValueError(f"rollbacks is {rollbacks}, but the run has made {len(history)}.")
        later_rollbacks = [] if rollbacks is None else history[rollbacks:]
        self.dropped = sorted(set(newest["dropped"]) - {number for _, numbers in later_rollbacks for number in numbers})
        # What the run did after the step that a later rollback went back to is not on the way that is asked for.
        known_up_to = min([step - 1, *(back_to for back_to, _ in later_rollbacks)])
        self.start, self.oldest = max((each for each in saved if each <= known_up_to), default=None), saved[0]

        changes = newest.get(names.SETTINGS_HISTORY, [])
        current = batch_settings(newest["fixed"], newest["free"])
        self.settings = next((until_then for at, until_then in changes if at >= step), current)
        self.changed_at = max((at for at, _ in changes if at < step), default=0)

        next_saved = next((each for each in saved[:-1] if each >= step), None)
        state = newest if next_saved is None else saver.read_trainer_state(next_saved)
        self.steps, self.epochs = (None if each == math.inf else each for each in state.get("budget") or (None, None))
        losses = Losses()
        losses.load_state_dict(state.get(names.LOSSES))
        self.losses = {at: loss for at, loss in losses.by_step().items() if at <= known_up_to}


@dataclass
class Replay(Loop):
    """A loop that has no saver, and makes no requests come true but those for validation."""

    def to_step(self, step: int, record: Record, saver: Saver) -> ReplayedBatches:
        """Train up to `step`, and return its batches."""
        run, state = self.run, self.state
        self._check_settings(record)
        with ExitStack() as on_exit:
            run.fire("setup")
            run.replaying = True
            on_exit.callback(setattr, run, "replaying", False)
            on_exit.enter_context(run)
            on_exit.callback(lambda: self._batches.close())
            start_training(run.model)
            self._go_to_start(step, record, saver)
            state.is_up_to_date, state.dropped_global_batches = False, record.dropped
            self._start(new_data=True)

            losses = {at: loss for at, loss in record.losses.items() if at > run.step}
            while not self._arrives_at(step):
                self._step()
                self._compare_loss(losses)

            batches = self._read_batches()
            self.updater.start_step(batches)
            run.take_requests()  # None may be left for a later `fit`.
        own = [batch for batch in batches if not batch.is_padding]
        replayed = ReplayedBatches(batch.data for batch in own)
        if self.feed.indices_of(batches[0]) is not None:
            replayed.indices = [self.feed.indices_of(batch) or [] for batch in own]
        return replayed

    def _check_settings(self, record: Record) -> None:
        if changes := differences(record.settings, batch_settings(*self.state.settings.current(self.run, self.feed))):
            raise ValueError(f"A replay needs the data and batches that the step had, but {'; '.join(changes)}.")
        if record.changed_at > (record.start or 0):
            raise ValueError(
                f"The run's data or batches changed at step {record.changed_at}, and no checkpoint is left from then "
                "until the step to replay."
            )

    def _go_to_start(self, step: int, record: Record, saver: Saver) -> None:
        if record.start is not None:
            self.run.resumed = saver.load(record.start)
            return
        problem = (
            f"To replay step {step}, a checkpoint from before it is needed, and the oldest is of step {record.oldest}."
        )
        if record.is_branch:
            raise ValueError(f"{problem} The run is a branch: replay its parent, or keep more checkpoints.")
        if not self.state.is_new:
            raise ValueError(f"{problem} A new Trainer, with the model as the run began, can replay it from step 0.")

    def _arrives_at(self, step: int) -> bool:
        """Do what comes between two steps, and tell whether the next global batch is that of `step`."""
        run, state = self.run, self.state
        state.validation_due |= run.take_requests().validation
        if self._is_finished():
            raise ValueError(f"The run ends at step {run.step}, so it has no step {step}.")
        if self._must_validate():
            self._validate()
        return run.step == step - 1 and state.global_batches_read not in state.dropped_global_batches

    def _compare_loss(self, losses: dict[int, float]) -> None:
        """Warn at the first step whose loss is not the one that the run had."""
        run = self.run
        then = losses.pop(run.step, run.loss)
        if then != run.loss and not (math.isnan(then) and math.isnan(run.loss)):
            losses.clear()
            if run.is_main:
                warnings.warn(
                    f"The replay is not exact: the loss of step {run.step} was {then!r}, and is now {run.loss!r}. The "
                    "batches may still be right. For the model too, it needs the run's code, callbacks, validation "
                    "data, initial weights and number of threads, and on CUDA deterministic=True.",
                    stacklevel=4,
                )
