"""`Run`: the state of a run as callbacks and step functions see it, and what they may ask for."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.trainloop.checks import check_count, check_number
from treadle.trainloop.data.counting import guess_count, warn_if_guess_is_doubtful
from treadle.trainloop.distributed.ranks import Ranks
from treadle.trainloop.distributed.strategy import Strategy
from treadle.trainloop.hooks import CallbackBase, Hooks
from treadle.trainloop.metrics import Media, Metrics
from treadle.trainloop.model.buffers import Buffers, Copies, is_observer
from treadle.trainloop.model.modes import switched
from treadle.trainloop.model.trainable import Trainable
from treadle.trainloop.optimization.optimizers import members
from treadle.trainloop.optimization.skipping import FiniteCheck, read_checks, reason_to_skip
from treadle.trainloop.requests import NO_REQUESTS, Requests
from treadle.trainloop.resume import generators, names
from treadle.trainloop.resume.events import EventLog
from treadle.trainloop.step import StepResult, add_to_means
from treadle.trainloop.weights import Variants, WeightSwitch

log = logging.getLogger("treadle.trainloop")

_HOW_TO_LOG = "A callback may log it in on_validation_end, or after the step if its name does not begin with 'val'."


class Run:
    """The state of a training run, as callbacks and step functions see it, and the requests that they can make.

    `Trainer` creates a `Run` for you. Create one yourself only to use callbacks in a hand-written loop, which then does
    the following:

    1. Enter the run in a `with` statement, and load `entries()` from a checkpoint if there is one.
    2. Call `start`.
    3. In each step, call `start_step`, `approve_update` and `end_step`.
    4. Call `finish` after the last step.

    Args:
        model: The model that the loop trains.
        optimizer: Its optimizer.
        callbacks: `Callback` objects. Their hooks are called in the order of this list.
        steps: The total number of steps, if it is known.
        log_every: Report the training metrics every this many steps.
        seed: Seeds the random generators inside `evaluating`.
        ranks: The `Ranks` to use. By default the run makes its own, for the model's device.
        can_checkpoint: Pass True if the loop acts on the checkpoint and rollback requests from `take_requests`.
            Otherwise callbacks that need checkpoints raise an error.
        can_validate: Pass True if the loop validates at intervals. Otherwise callbacks that need validation raise an
            error.

    Attributes:
        model: Your model, without any DDP or FSDP wrapper.
        optimizers: The optimizer of each phase, by the phase's name. Without phases the name is `"main"`. A list of
            optimizers appears as one optimizer, which has all their parameter groups and lists them as `members`.
        callbacks: The callbacks, by the name of their checkpoint entry.
        ranks: The `Ranks`, for exchanging values with the other ranks.
        rank: This process's rank, from 0.
        world_size: The number of ranks.
        is_main: Whether this is rank 0.
        device: The device that this rank trains on.
        step: The number of steps done.
        steps: The total number of steps, or None if it is not known.
        epoch: The number of epochs done.
        samples: The number of samples trained on, over all ranks.
        phase: The name of the phase that is being updated.
        loss: The last step's mean loss over all ranks. With phases, it is the first phase's loss.
        skipped: Whether the last step's update was skipped. With phases, this is about the first phase.
        metrics: The `Metrics` that collects means for the next report, where they are logged under `train/`. During
            validation it collects the means of the validation pass.
        logged: The latest value of everything that was logged, by name. A resume restores rank 0's values.
        weight_variants: Other weights to validate with, such as `"ema"`. Each name maps to a function that returns a
            context manager, inside which the model holds those weights. A callback adds its own in `setup`.
        fitting: Whether training is under way. It is False in a `validate` or `predict` outside `fit`.
        replaying: Whether `Trainer.replay` is making these steps. A callback must then write nothing.
        resumed: Whether this call of `fit` continues from a checkpoint or from an earlier call.
        rollbacks: The number of rollbacks so far. A rollback does not reset this count.
        can_checkpoint: Whether there is a checkpointer, which `request_checkpoint` and `request_rollback` need.
        saves_frozen: Whether checkpoints hold the frozen weights. If not, a callback's state should leave them out too.
        rollback_reach: How many steps a rollback can always go back, given how many checkpoints are kept.
        can_validate: Whether validation runs at intervals during training.
        validation_sets: The names of the validation sets, if `fit` was given a dict of them.
        validation_set: The name of the validation set that is being read, or None.
        closing_validation: Whether the latest validation took place only because the run ended. Do not let such a
            validation affect training, because the run may be extended later.
        data_wait_s: The seconds that this process has spent waiting for training data.
        checkpoint_stall_s: The seconds that this process has spent waiting for saves.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        callbacks: Sequence[CallbackBase] = (),
        steps: int | None = None,
        log_every: int = 50,
        seed: int = 0,
        ranks: Ranks | None = None,
        can_checkpoint: bool = False,
        can_validate: bool = False,
    ) -> None:
        check_count("log_every", log_every, most=math.inf)
        check_number("steps", steps or 0, most=math.inf)
        generators.check_seed(seed)
        self.model = model
        self.optimizers: dict[str, Optimizer] = {} if optimizer is None else {"main": optimizer}
        self.log_every, self.seed = log_every, seed

        self.ranks = ranks or Ranks(next((parameter.device for parameter in model.parameters()), "cpu"))
        self.rank, self.world_size, self.is_main = self.ranks.rank, self.ranks.world_size, self.ranks.is_main
        self.device = self.ranks.device

        self.steps = steps
        self.step = self.epoch = self.samples = self.rollbacks = 0
        self.phase = "main"
        self.loss = math.nan
        self.skipped = self.fitting = self.resumed = self.closing_validation = False
        self.can_checkpoint, self.can_validate = can_checkpoint, can_validate
        self.validation_sets: tuple[str, ...] = ()
        self.validation_set: str | None = None
        self.rollback_reach, self.saves_frozen = math.inf, True
        self.data_wait_s = self.checkpoint_stall_s = 0.0
        self.metrics = Metrics(self.ranks)
        self.logged: dict[str, float] = {}
        self.weight_variants: Variants = {}

        self._hooks = Hooks(callbacks, self.device)
        self.callbacks = self._hooks.callbacks
        self._replaying = False
        self._trainable = Trainable(model)
        # For a hand-written loop: the model's buffers, and what they held when the step began.
        self._model_buffers = Buffers(model)
        self._buffers_before: Copies | None = None

        # These carry a callback's calls to the parts of the trainer that act on them. They are not for users.
        self.own_requests = NO_REQUESTS
        self.finite_checks: list[FiniteCheck] = []
        self.strategy = Strategy(model)
        self.weight_switch = WeightSwitch(self.strategy)
        self.logged_at: dict[str, int] = {}
        self.event_log: EventLog | None = None

    @property
    def replaying(self) -> bool:
        """Whether `Trainer.replay` is making these steps. A callback must then write nothing."""
        return self._replaying

    @replaying.setter
    def replaying(self, replaying: bool) -> None:
        self._replaying = replaying
        self._hooks.set_replaying(replaying)

    # For callbacks and step functions.

    def log(self, scalars: Mapping[str, float]) -> None:
        """Log numbers by name at the current step. To log a mean over steps and ranks, use `metrics.add` instead."""
        scalars = {name: float(value) for name, value in scalars.items()}
        self.logged.update(scalars)
        self.logged_at.update(dict.fromkeys(scalars, self.step))
        self.fire("on_log", scalars)

    def log_media(self, name: str, media: Media) -> None:
        """Log an image, a video, a sound or a text under `name`, at the current step."""
        self.fire("on_media", name, media)

    def log_event(self, event: str, /, **details: Any) -> None:
        """Add a line to the run's `events.jsonl`, with the name `event`, the current step and `details`.

        The call has an effect only on rank 0, during a `fit` with a checkpointer.
        """
        if self.event_log is not None and self.is_main:
            self.event_log.add({"event": event, "step": self.step, **details})

    def request_checkpoint(self) -> None:
        """Ask for a checkpoint before the next step. A request from one rank holds for all ranks."""
        self.own_requests = self.own_requests._replace(checkpoint=True)

    def request_validation(self) -> None:
        """Ask for a validation pass before the next step. A request from one rank holds for all ranks.

        Nothing happens if there is no validation data, or if this step has already been validated.
        """
        self.own_requests = self.own_requests._replace(validation=True)

    def request_stop(self, *, unfinished: bool = False) -> None:
        """Ask to save and stop before the next step. A request from one rank holds for all ranks.

        Args:
            unfinished: With False the run has ended, and `fit` returns. With True the run is to be resumed later, and
                `fit` raises `Preempted`.
        """
        self.own_requests = self.own_requests._replace(stop=True, unfinished=self.own_requests.unfinished or unfinished)

    def request_rollback(self, bad_steps: int = 1) -> None:
        """Ask to undo the last `bad_steps` steps. A request from one rank holds for all ranks.

        The trainer loads the newest checkpoint from before those steps, and trains on without their batches.
        """
        check_count("bad_steps", bad_steps)
        self.own_requests = self.own_requests._replace(rollback=max(self.own_requests.rollback, int(bad_steps)))

    def value_to_follow(self, name: str, metrics: Mapping[str, float]) -> float | None:
        """Return the metric that a callback such as early stopping should act on. Call it in `on_validation_end`.

        Args:
            name: The name of the metric.
            metrics: The mapping that `on_validation_end` was given.

        Returns:
            `metrics[name]`, or None if this validation must not affect training. That is the case before step 1, and
            when `closing_validation` is True.

        Raises:
            ValueError: If `name` is missing from a validation that may affect training. A missing name that looks like
                a validation score also raises before step 1.
        """
        steers = self.step > 0 and not self.closing_validation
        is_validations = name.startswith(("val/", "val_")) or any(key.endswith(f"/{name}") for key in metrics)
        if name not in metrics and (steers or (is_validations and self.step == 0)):
            hint = "A callback that logs it needs in_replay = True." if self.replaying else _HOW_TO_LOG
            scores = [key for key in metrics if not key.startswith(("train/", "parameters/", "lr"))]
            raise ValueError(f"The run follows {name!r}, but validation gives {scores}. {hint}")
        return metrics[name] if steers else None

    def check_finite(self, value: Tensor, *, then: Callable[[float], None] | None = None) -> None:
        """Skip the coming update unless `value` is finite on all ranks. Call it in `before_update`, on every rank.

        The value is read together with the loss, so the check adds no wait for the device.

        Args:
            value: A scalar tensor, such as the gradient norm.
            then: A function that gets the value's mean over the ranks, and may raise. It is not called after an fp16
                overflow, which the loss scaler handles.
        """
        self.finite_checks.append((value, then))

    @contextmanager
    def evaluating(self, weights: str | None = None) -> Iterator[None]:
        """Return a context in which you can call the model without affecting training.

        Inside it the model is in eval mode and gradients are off. The random generators are seeded from the step, and
        are restored afterwards. Under FSDP every rank must enter the context, and all ranks must call the blocks named
        by `shard=` in the same order.

        Args:
            weights: The name of one of the `weight_variants`, such as `"ema"`. The default is the training weights.
        """
        seed = generators.derive_seed(self.seed, "evaluating", self.ranks.data_parallel.rank, self.step)
        with (
            generators.forked(self.device, seed),
            self.weight_switch.schedule_free.evaluating(),
            switched(self.model, self.model.eval),
            # Only these are put back: a callback may write to other buffers on purpose, as to a target network's.
            Buffers(self.model, only=is_observer).kept() if self.fitting else nullcontext(),
            torch.no_grad(),
            self.weight_switch.callable_with(weights, self.weight_variants),
        ):
            yield

    def full_weights(self, weights: str | None = None) -> dict[str, Tensor]:
        """Return a CPU copy of the model's whole state dict. Under FSDP every rank must call it.

        Args:
            weights: The name of one of the `weight_variants`, such as `"ema"`. The default is the training weights.
        """
        return self.weight_switch.copy_of(weights, self.weight_variants)

    # For the loop that drives the run.

    def __enter__(self) -> Self:
        """Call the callbacks' `setup`. Leaving the `with` statement calls their `teardown`."""
        self.fire("setup")
        return self

    def __exit__(self, *exception: object) -> None:
        if self.fitting:
            self._trainable.stop()
        self.fitting = False
        with ExitStack() as stack:
            for callback in reversed(self._hooks.active.values()):
                stack.callback(callback.teardown, self)

    def entries(self) -> dict[str, Any]:
        """Return what a hand-written loop must checkpoint beside its model, optimizer and loader.

        Returns:
            Objects with `state_dict` and `load_state_dict`, by entry name: this run, its `metrics`, and each callback
            that has a state.
        """
        return {names.RUN: self, names.METRICS: self.metrics, **self._hooks.overriding("state_dict")}

    def start(self) -> None:
        """Begin training in a hand-written loop. Call it after loading the checkpoint, if there is one."""
        self.fitting = True
        self.resumed = self.resumed or self.step > 0
        if self.resumed:
            self.fire("on_restore")
        self.fire("on_fit_start")
        self._model_buffers = Buffers(self.model)
        if (differences := self._trainable.start()) and self.is_main:
            warnings.warn(f"The run goes on from step {self.step}, but {'; '.join(differences)}.", stacklevel=2)
        if not self.resumed:
            sizes = [(parameter.numel(), parameter.requires_grad) for parameter in self.model.parameters()]
            total, trainable = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
            self.log({"parameters/total": total, "parameters/trainable": trainable})
            self.log_media("torch_version", Media("text", str(torch.__version__)))

    def start_step(self, batch: Any) -> None:
        """Begin a step in a hand-written loop. Call it before the forward pass, with the batch on the device."""
        self.fire("on_step_start")
        self.fire("on_batch", batch)
        if self._buffers_before is None:  # A loop that accumulates may call this for each batch of a step.
            self._buffers_before = self._model_buffers.copy()

    def approve_update(self, loss: Tensor) -> bool:
        """Decide whether a hand-written loop may step its optimizer. Call it after `backward`, on every rank.

        It calls the callbacks' `before_update`, and then checks that `loss` and any values given to `check_finite` are
        finite on all ranks.

        Returns:
            True if the optimizer should step. With False, the skip has been logged, and the model's buffers are back as
            they were at `start_step`.
        """
        self.fire("before_update", self.optimizers[self.phase])
        _, (self.loss,), checked = read_checks(self.finite_checks, self.ranks, [], [loss])
        reason = reason_to_skip(self.loss, checked)
        self.skipped, has_phases = reason is not None, len(self.optimizers) > 1
        prefix = f"{self.phase}/" if has_phases else ""
        self.metrics.add(prefix + "skipped", float(self.skipped))
        if not self.skipped:
            self.metrics.add_peak(prefix + "loss", self.loss, self.step + 1)
        if self.skipped and self.is_main:
            log.warning(
                "Step %d%s is skipped: %s.", self.step + 1, f", phase {self.phase}" if has_phases else "", reason
            )
        if self._buffers_before is not None and self.skipped:
            self._model_buffers.restore(self._buffers_before)
        if self._buffers_before is not None and has_phases:
            self._buffers_before = self._model_buffers.copy()  # A skip in the next phase leaves this one's work alone.
        return not self.skipped

    def end_step(self, batch: Any, result: StepResult) -> None:
        """End a step in a hand-written loop. Call it after the optimizer has stepped, or after a skipped update.

        It advances `step`, calls the callbacks' `on_step_end`, and reports the metrics if a report is due.

        Args:
            batch: The batch of the step.
            result: Its loss and metrics, such as `StepResult(loss)`.
        """
        if not self.step and result.weight is None:
            warn_if_guess_is_doubtful(batch)
        samples, self._buffers_before = guess_count(batch), None
        if not self.skipped:
            add_to_means(self.metrics, result, samples)
        count_step(self, samples * self.ranks.data_parallel.size, batch, result)

    def end_validation(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Log the scores of a hand-written validation pass, and pass them to the callbacks. Call it on every rank.

        Args:
            metrics: The scores over all ranks, under names such as `"val/loss"`.

        Returns:
            The scores, and everything else that rank 0 has logged at this step. `ReduceLROnPlateau` may follow any of
            these values.
        """
        scores = {name: float(value) for name, value in metrics.items()}
        self.log(scores)
        callbacks, shown = self._hooks.active, dict(scores)
        waiting = {name: each for name, each in callbacks.items() if each.follows_metric not in (None, *scores)}
        others = [each for name, each in callbacks.items() if name not in waiting]
        self._hooks.call_on(others, "on_validation_end", self, shown)
        if added := {name: value for name, value in shown.items() if name not in scores}:
            self.log(added)
        followed = self.ranks.broadcast(scores | logged_now(self))
        self._hooks.call_on(waiting.values(), "on_validation_end", self, dict(followed))
        return followed

    def take_requests(self) -> Requests:
        """Return what any rank has requested since the last call, for a hand-written loop. Call it on every rank."""
        requests, self.own_requests = self.own_requests, NO_REQUESTS
        if self.world_size == 1:
            return requests
        buffers = self.strategy.buffers  # Their flag travels with the requests, to spare a message.
        checkpoint, stop, unfinished, validation, rollback, late = self.ranks.maximum([*requests, buffers.changed_late])
        if late:
            buffers.sync(any_changed=True)
        return Requests(bool(checkpoint), bool(stop), bool(unfinished), bool(validation), rollback)

    def finish(self) -> None:
        """End a hand-written loop: report the remaining metrics, and call the callbacks' `on_fit_end`."""
        report_means(self)
        self.fire("on_fit_end")

    def fire(self, hook: str, *arguments: Any) -> None:
        """Call the hook named `hook` on each callback, with the run and then `arguments`.

        A hand-written loop needs it only for hooks that no other method calls, such as `on_epoch_end`.
        """
        if self.callbacks:
            self._hooks.call(hook, self, *arguments)

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, the latest logged values, and which parameters are frozen."""
        return {name: getattr(self, name) for name in names.RUN_COUNTERS} | {
            names.LOGGED: {name: (value, self.logged_at.get(name)) for name, value in self.logged.items()},
            names.TRAINABLE: self._trainable.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        for name in names.RUN_COUNTERS:
            setattr(self, name, state[name])
        if (logged := state.get(names.LOGGED)) is not None:
            self.logged.clear()
            self.logged.update({name: value for name, (value, _) in logged.items()})
            self.logged_at = {name: step for name, (_, step) in logged.items()}
        self._trainable.load_state_dict(state.get(names.TRAINABLE))
        if self.fitting:  # A rollback. Otherwise `start` does it, once the script and the callbacks have had their say.
            self._trainable.restore()


def count_step(run: Run, samples: int, batch: Any = None, result: StepResult | None = None) -> None:
    """End a step, the `Trainer`'s or a hand-written loop's: count it, tell the callbacks, and log if that is due."""
    run.step += 1
    run.samples += samples
    run.fire("on_step_end", batch, result)
    if run.step % run.log_every == 0:
        report_means(run)
        run.metrics.clear()


def logged_now(run: Run) -> dict[str, float]:
    """Return what has been logged at the current step."""
    return {name: value for name, value in run.logged.items() if run.logged_at.get(name) == run.step}


def report_means(run: Run) -> None:
    """Log the training means and peaks since the last report, with the learning rates of the next step."""
    if not (means := run.metrics.compute()):
        return
    scalars = {f"train/{name}": value for name, value in means.items()}
    for phase, optimizer in run.optimizers.items():
        for number, member in enumerate(members(optimizer)):
            prefix = (
                "lr" + (f"/{phase}" if len(run.optimizers) > 1 else "") + ("" if member is optimizer else f"/{number}")
            )
            for index, group in enumerate(member.param_groups):
                name = prefix if len(member.param_groups) == 1 else f"{prefix}/{group.get('name', index)}"
                scalars[name] = group["lr"]
    run.log(scalars)
