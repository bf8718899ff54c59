import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from torch.optim import Optimizer

from treadle.trainloop.hooks import CallbackBase
from treadle.trainloop.metrics import Media
from treadle.trainloop.run import Run
from treadle.trainloop.step import StepResult


class Callback(CallbackBase):
    """The base class for optional work in a run, such as logging, gradient clipping or a weight average.

    Override the hooks that you need. In a step they are called in this order: `on_step_start`, `on_batch`,
    `before_update`, `on_step_end`. Every hook runs on every rank, on the training thread.

    Hooks run on a copy of the global random generators, so the random numbers that a hook draws never change training.
    The exceptions are `on_batch` and `before_update`, which are part of the training step.

    A callback that overrides `state_dict` is saved in each checkpoint, under its `name`. Override any of the attributes
    below to tell the trainer more about your callback.

    Attributes:
        draws_random: Whether any hook draws random numbers outside `Run.evaluating`. Set it to False to save the time
            of copying the generators in each step.
        makes_requests: Set it to False in a class that never calls a `request_` method of `Run`. If all callbacks do
            so, the ranks exchange one message fewer in most steps. Subclasses do not inherit it.
        per_rank: Set it to True if `state_dict` differs between ranks. Otherwise rank 0's state is saved, and every
            rank loads it.
        per_run: Set it to True if the state belongs to one run alone, as the id of a remote logging run does. A branch
            made with `fit(start_from=...)` then starts the callback afresh, and does not load its parent's state.
        in_replay: Set it to False if the callback only observes, writes files or stops the run. `Trainer.replay` then
            calls none of its hooks except `setup`.
        follows_metric: The name of the metric that the callback acts on, as early stopping does. If that is not one of
            the validation scores, this callback's `on_validation_end` is called last, and gets every value logged at
            the step.
        recorded_settings: The callback's settings as plain values, by name. They are saved in each checkpoint, and a
            resume with different values gives a warning.
    """

    draws_random: bool = True
    makes_requests: ClassVar[bool] = True
    per_rank: bool = False
    per_run: bool = False
    in_replay: bool = True
    follows_metric: str | None = None
    recorded_settings: Mapping[str, Any] = MappingProxyType({})
    _stored_as: ClassVar[str]

    def __init_subclass__(cls, *, stored_as: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if stored_as is not None:  # `dataclass(slots=True)` makes its class a second time, without the argument.
            cls._stored_as = stored_as

    @property
    def name(self) -> str:
        """The name of the checkpoint entry that holds this callback's state.

        It is the class's name in snake case, and a second callback of the same name gets the suffix `_2`. Renaming the
        class would therefore lose its saved state. To fix the entry's name, write `class Mine(Callback,
        stored_as="mine")`. Subclasses do not inherit `stored_as`.
        """
        kind = type(self)
        return vars(kind).get("_stored_as") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()

    def setup(self, run: Run) -> None:
        """Called once, with the model on its device, before a checkpoint loads. Check settings and allocate here."""

    def on_restore(self, run: Run) -> None:
        """Called after a checkpoint was loaded, on a resume or a rollback. `run.step` is the checkpoint's step."""

    def on_fit_start(self, run: Run) -> None:
        """Called when training starts. If `run.resumed` is True, training continues from `run.step`."""

    def on_step_start(self, run: Run) -> None:
        """Called at the start of each step. `run.step` is the number of steps done so far."""

    def on_batch(self, run: Run, batch: Any) -> None:
        """Called for each training or validation batch, once it is on the device and before it is used.

        The hook may change the batch in place. It is also called for the padding batch that a rank runs when its own
        data has run out before the other ranks' data.
        """

    def before_update(self, run: Run, optimizer: Optimizer) -> None:
        """Called just before `optimizer` steps, with the gradients accumulated, synchronised and unscaled.

        Clip or inspect gradients here. `run.phase` names the phase, and `Run.check_finite` can skip the update.
        """

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        """Called after each step, once `run.step` has advanced. That includes steps whose update was skipped.

        Args:
            run: The run. `run.skipped` tells whether the update was skipped.
            batch: This rank's last batch of the step, or a padding batch if the rank had none.
            result: This rank's last result from the step function, with the loss detached. With phases, it is the first
                phase's. A rank without a result gets the step's loss, with the weight 0.
        """

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        """Called when numbers are logged for step `run.step`. Those from the trainer are the same on every rank."""

    def on_media(self, run: Run, name: str, media: Media) -> None:
        """Called when this rank logs an image, a video, a sound or a text with `Run.log_media`."""

    def on_epoch_end(self, run: Run) -> None:
        """Called after the last step of an epoch, once `run.epoch` has advanced."""

    def on_validation_start(self, run: Run) -> None:
        """Called once at the start of a validation pass, however many validation sets there are."""

    def on_validation_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        """Called after each of this rank's validation batches.

        Ranks may have different numbers of batches, so do not communicate with other ranks here.
        """

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Called after a validation pass, before the step's checkpoint. `metrics` holds the scores over all ranks.

        A value that you log here with `run.log` can be monitored like a validation score: by `keep_best`,
        `ReduceLROnPlateau` and early stopping.
        """

    def on_checkpoint_start(self, run: Run) -> None:
        """Called just before the state is copied for a checkpoint. Flush files that must keep up with it here."""

    def on_checkpoint_saved(self, run: Run, step: int) -> None:
        """Called once the checkpoint of `step` is completely written, which may be several steps later.

        Ranks may get this call at different steps, so do not communicate with other ranks here.
        """

    def on_fit_end(self, run: Run) -> None:
        """Called when training has finished or was stopped early, and the last checkpoint is written.

        It is not called on preemption or on an error.
        """

    def teardown(self, run: Run) -> None:
        """Called whenever `fit` exits, also on preemption or on an error. Close files and stop threads here.

        Another rank may have died, so do not communicate with other ranks here.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state that this callback needs in order to continue after a resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
