import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.trainloop.callback import Callback
from treadle.trainloop.checks import check_count, check_number
from treadle.trainloop.data.feed import Feed
from treadle.trainloop.data.workers import readable_errors
from treadle.trainloop.distributed import failures
from treadle.trainloop.distributed.placement import Placement
from treadle.trainloop.evaluation.metric_objects import check_metric_objects
from treadle.trainloop.evaluation.passes import Validation, ValidationData, feeds_by_name, predict
from treadle.trainloop.initializing.initializer import Initializer
from treadle.trainloop.loop import Loop, LoopOptions
from treadle.trainloop.model.modes import modes_of, set_modes, start_training
from treadle.trainloop.optimization.optimizers import joined
from treadle.trainloop.optimization.precision import (
    LossScaling,
    deterministic_kernels,
    mixed_precision,
    warn_of_half_precision_weights,
)
from treadle.trainloop.replay import Record, Replay, ReplayedBatches
from treadle.trainloop.resume.branch import Branch
from treadle.trainloop.resume.preemption import Preemption
from treadle.trainloop.resume.saver import CheckpointerProtocol, Saver
from treadle.trainloop.resume.settings import Settings
from treadle.trainloop.resume.state import TrainerState
from treadle.trainloop.run import Run
from treadle.trainloop.step import BoundStep, Phase, StepFunction, optimizers_of
from treadle.trainloop.update import PhaseState, Updater
from treadle.trainloop.weights import WeightSwitch

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AnyLoop = TypeVar("AnyLoop", bound=Loop)


class Trainer:
    """Trains a model with an optimizer and a step function, in one process or on many ranks.

    The constructor joins the process group if torchrun or `srun` started the script. It then moves the model to the
    device and wraps or shards it. A *step* is one optimizer update, made of `accumulate` batches on each rank.

    Args:
        model: Any `nn.Module`. The step function always gets this object, never a DDP or FSDP wrapper.
        optimizer: An optimizer, or a list of optimizers that share one backward pass. Pass None for a trainer that only
            validates and predicts. Optimizers that need a closure, such as L-BFGS, are not supported.
        step: The step function, `step(model, batch)` or `step(model, batch, run)`. It returns the batch's mean loss, a
            `StepResult`, or None to skip the update on all ranks.
        scheduler: A learning-rate scheduler, or a list of schedulers for a list of optimizers.
        scheduler_every: Whether the scheduler advances after each `"step"` or each `"epoch"`. `ReduceLROnPlateau`
            ignores this and advances after each validation.
        monitor: The name of the validation metric that `ReduceLROnPlateau` follows.
        validation_step: The step function for validation. The default is `step`.
        metrics: Validation metrics that are not means, such as AUROC, by name. Each is an object with `update`,
            `compute` and `reset`. The step function returns the arguments of `update` under the same name in
            `StepResult.metrics`.
        callbacks: `Callback` objects. Their hooks are called in the order of this list.
        checkpointer: A `treadle.checkpointing.Checkpointer`, or your own `CheckpointerProtocol`. `fit` resumes from its
            newest checkpoint, and saves on schedule, on request, on preemption and at the end. Without a checkpointer
            nothing is saved.
        checkpoint_every: Save a checkpoint every this many steps.
        checkpoint_every_s: Also save when this many seconds have passed since the last save. None turns this off.
        save_frozen: Whether checkpoints hold the frozen weights. With False they hold only a digest of each, and the
            script must build the same frozen weights in order to resume.
        extra: Further objects to checkpoint, by entry name. Each needs `state_dict` and `load_state_dict`.
        validate_every: Validate every this many steps, or after each `"epoch"`. The default is `"epoch"` if `fit` is
            given `epochs`. The last step is always validated.
        validate_first: Also validate before the first step.
        validation_batches: The most batches that each rank reads in a validation pass. The default is all of them.
        log_every: Report the training metrics every this many steps.
        accumulate: The number of batches in a step on each rank, for gradient accumulation. The last step of an epoch
            may have fewer.
        precision: `"fp32"`, `"bf16"` or `"fp16"`. With the last two, the step function runs under autocast. The weights
            keep their dtype.
        scaler: A `GradScaler` to use in place of the default loss scaler of fp16.
        max_skips: How many updates in a row may be skipped for a non-finite loss or gradient. One more raises
            `FloatingPointError`.
        compile: True to compile the step function with `torch.compile`, or a dict of that function's options. Shapes
            are static unless the dict sets `dynamic`, so that a resumed run uses the same graphs.
        compile_validation: The same as `compile`, for the validation step.
        seed: Seeds the global random generators when `fit` starts, and each `Loader` that has no seed of its own. It
            does not seed the construction of the model, which happens before that.
        deterministic: Use only deterministic kernels, which an exact resume needs on CUDA.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`. `"auto"` keeps a model on the accelerator where it
            already is, and otherwise chooses as `choose_device` does.
        strategy: How several ranks train the model: `"ddp"`, `"fsdp"`, or `"own"` for a model that you have
            parallelised yourself.
        shard: With `"fsdp"`, the blocks that FSDP gathers one at a time. Give a module class, a sequence of classes or
            modules, or a function that returns True for a block. By default the whole model is gathered at once.
        replicas: With `"fsdp"`, divide the ranks into this many groups, and shard the model within each group.
        data_mesh: With `"own"`, the `DeviceMesh` of the ranks that get different batches. By default all ranks get the
            same batches.
        initialize: Fills a model that was built on the meta device, once its shards have memory. Give a function
            `initialize(model)` that sets the weights and buffers in place, or the path of a safetensors file or of a
            folder from `save_pretrained`. A checkpoint is loaded afterwards, if there is one.
        sync_batchnorm: Compute batch-norm statistics over all ranks. This works on the CPU too.
        timeout_s: How many seconds a rank waits for the other ranks before it fails.

    Attributes:
        run: The `Run`, which holds the step count and the logged values. Callbacks get the same object.
    """

    _phases: Sequence[Phase] | None = None  # `from_phases` sets it before it calls `__init__`.

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        step: StepFunction,
        *,
        scheduler: LRScheduler | Sequence[LRScheduler | None] | None = None,
        scheduler_every: Literal["step", "epoch"] = "step",
        monitor: str = "val/loss",
        validation_step: StepFunction | None = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] = (),
        checkpointer: CheckpointerProtocol | None = None,
        checkpoint_every: int | None = None,
        checkpoint_every_s: float | None = 900.0,
        save_frozen: bool = True,
        extra: Mapping[str, Any] | None = None,
        validate_every: int | Literal["epoch"] | None = None,
        validate_first: bool = False,
        validation_batches: int | None = None,
        log_every: int = 50,
        accumulate: int = 1,
        precision: str = "fp32",
        scaler: GradScaler | None = None,
        max_skips: int = 100,
        compile: bool | Mapping[str, Any] = False,
        compile_validation: bool | Mapping[str, Any] = False,
        seed: int = 0,
        deterministic: bool = False,
        device: str | torch.device = "auto",
        strategy: str = "ddp",
        shard: type[nn.Module] | Sequence[type[nn.Module] | nn.Module] | Callable[[nn.Module], bool] | None = None,
        replicas: int = 1,
        data_mesh: "DeviceMesh | None" = None,
        initialize: Callable[[Any], object] | str | os.PathLike[str] | None = None,
        sync_batchnorm: bool = False,
        timeout_s: float = 1800.0,
    ) -> None:
        phases = list(self._phases or ())
        if not phases and optimizer is not None:
            main = Phase(
                "main",
                model,
                joined(optimizer),
                step,
                scheduler=scheduler,
                scheduler_every=scheduler_every,
                monitor=monitor,
            )
            phases.append(main)
        check_metric_objects(metrics := {} if metrics is None else metrics)
        self._metric_objects = dict(metrics)
        self._loop_options = LoopOptions(accumulate, validate_every, validate_first, validation_batches)
        check_count("max_skips", max_skips, 0, math.inf)
        if checkpointer is None and checkpoint_every is not None:
            raise ValueError("checkpoint_every needs a checkpointer to save to: pass checkpointer=Checkpointer(...).")
        placement = Placement(strategy, shard, replicas, data_mesh, sync_batchnorm)
        ranks = placement.join_ranks(model, device, timeout_s)

        self.run = run = Run(model, callbacks=callbacks, log_every=log_every, seed=seed, ranks=ranks)
        run.optimizers = {phase.name: phase.optimizer for phase in phases}
        run.can_checkpoint, run.saves_frozen = checkpointer is not None, save_frozen
        self._dtype, scaler = mixed_precision(precision, scaler, run.device)
        if self._dtype is not None and phases and run.is_main:
            warn_of_half_precision_weights(model)
        with failures.reported_to_all_ranks():
            self._initializer = Initializer(model, initialize, ranks, seed)
            run.strategy = placement.place(model, phases, ranks, self._dtype)
            self._initializer.initialize(run.strategy.root, optimizers_of(phases))
            run.strategy.start()
        run.weight_switch = WeightSwitch(run.strategy, optimizers_of(phases))
        self._kernels = deterministic_kernels if deterministic else nullcontext
        self._validation_step = BoundStep(validation_step or step, run, self._dtype, compile_validation)

        phase_states = [PhaseState(phase, BoundStep(phase.step, run, self._dtype, compile), run) for phase in phases]
        scaling = None if scaler is None else LossScaling(scaler, run.device)
        self._updater = Updater(run, run.strategy, phase_states, scaling, max_skips, self._metric_objects)
        self._state = TrainerState(run, phase_states, Settings(phases, accumulate, precision))
        entries = self._state.entries(scaler, extra or {})
        self._saver = None
        if checkpointer is not None:
            self._saver = Saver(checkpointer, run, entries, checkpoint_every, checkpoint_every_s, validate_every)
            self._state.ranked_by = None if self._saver.best is None else self._saver.best.ranked_by
        self._preemption = Preemption()

    @classmethod
    def from_phases(cls, model: nn.Module, phases: Sequence[Phase], **options: Any) -> Self:
        """Make a trainer whose step has several backward passes, each with its own optimizer, as a GAN needs.

        The phases run in order on the same batches, and together they count as one step.

        Args:
            model: A module that contains the modules of all the phases.
            phases: The `Phase` objects, in order. The first one's step function is the default `validation_step`.
            **options: Keyword arguments of `Trainer`. `scheduler`, `scheduler_every` and `monitor` belong in each
                `Phase` instead.
        """
        if not phases:
            raise ValueError("A run needs at least one phase.")
        if misplaced := options.keys() & {"scheduler", "scheduler_every", "monitor"}:
            raise ValueError(f"With phases, {', '.join(sorted(misplaced))} belongs in a Phase.")
        trainer = cls.__new__(cls)
        trainer._phases = list(phases)
        cls.__init__(trainer, model, phases[0].optimizer, phases[0].step, **options)
        return trainer

    def fit(
        self,
        data: Iterable[Any],
        validation: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        new_data: bool = False,
        start_from: str | os.PathLike[str] | None = None,
    ) -> Run:
        """Train until the run has done `steps` or `epochs` in total, resuming from the newest checkpoint if any.

        A finished run trains no further, and a larger total extends it. If both totals are given, training stops at
        whichever comes first.

        Args:
            data: The training data: a `Loader`, or any other iterable of batches.
            validation: The validation data in the same form, or a dict of several validation sets by name.
            steps: The total number of steps, including those made before a resume.
            epochs: The total number of epochs, counted in the same way.
            new_data: Resume even if the data or the seed differs from the checkpoint's. The run then starts a new
                epoch.
            start_from: A checkpoint of another run, or a folder of its checkpoints, to branch from. The weights, the
                optimizer's moments, the step count and the data position come from there. The learning rates and the
                schedule are this script's. It is not read once this run has a checkpoint of its own.

        Returns:
            The `Run`. Its `logged` holds the latest value of each metric.

        Raises:
            Preempted: If SIGTERM, SIGUSR1 or Ctrl-C arrived before the end. The checkpoint is saved first.
            ValueError: If the data or the seed differs from the checkpoint's, and `new_data` is False.
            FloatingPointError: If more than `max_skips` updates in a row were not finite.
        """
        if steps is None and epochs is None:
            raise ValueError("fit needs a budget: pass steps= or epochs=.")
        for name, budget in (("steps", steps), ("epochs", epochs)):
            if budget is not None:
                check_number(name, budget, most=math.inf)
        branch = None
        if start_from is not None:
            branch = Branch(start_from, self.run, self._state, self._needs_saver("to save a branch with"))
        with self._session():
            self._loop(Loop, data, validation, self._saver, steps, epochs).fit(new_data, branch)
        return self.run

    def restore(self, step: int | Literal["best"] | None = None) -> int | None:
        """Load a checkpoint without training, for example before `validate` or `predict`.

        A later `fit` still resumes from the newest checkpoint. To train on from an older one, pass it as `start_from`
        to a trainer with a new checkpoint folder.

        Args:
            step: The step of the checkpoint, or `"best"` for the best by the checkpointer's `monitor`. The default is
                the newest.

        Returns:
            The step that was loaded, or None if there is no checkpoint.

        Raises:
            FileNotFoundError: If there is no checkpoint and the trainer has no optimizer.
        """
        saver, run = self._needs_saver("to restore from"), self.run
        if isinstance(step, str) and step != "best":
            raise ValueError(f"restore takes a step or 'best', not {step!r}.")
        is_mid_run = run.fitting and not self._state.has_ended
        if is_mid_run and step is not None:
            raise ValueError("During fit, restore can go back only in on_fit_end. Use run.request_rollback.")
        with self._session():
            run.fire("setup")
            modes = modes_of(run.model)
            start_training(run.model)  # A checkpoint holds the weights as they are in training.
            try:
                has_loaded = saver.load(saver.best_step() if isinstance(step, str) else step)
                self._state.is_up_to_date &= step is None
                if has_loaded:
                    self._initializer.check_is_set()
                    run.weight_switch.schedule_free.train()  # One that was saved in train mode has no average yet.
                if not is_mid_run:
                    run.weight_switch.schedule_free.eval()
            finally:
                set_modes(modes)
        if not has_loaded and not self._updater.phases:
            raise FileNotFoundError("The checkpointer's folder has no checkpoint, so there is nothing to evaluate.")
        return run.step if has_loaded else None

    def replay(
        self,
        data: Iterable[Any],
        validation: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        *,
        step: int,
        rollbacks: int | None = None,
    ) -> ReplayedBatches:
        """Repeat the run up to just before `step`, and return the batches that this rank had in that step.

        It loads the last checkpoint before `step` and trains from there. Afterwards the model and the random generators
        are as the step function found them. Nothing is saved or logged, so the original run may still be training. If
        no earlier checkpoint is left, a new trainer starts from the model as the script built it.

        Args:
            data: The training data that `fit` was given.
            validation: The validation data that `fit` was given. It is needed only if validation affects training, as
                it does with `ReduceLROnPlateau`.
            step: The step to look at, counted from 1 as in the logs.
            rollbacks: Replay the step as it was when the run had made this many rollbacks. The default is after all of
                them.
        """
        saver = self._needs_saver("to replay from")
        check_count("step", step)
        check_count("rollbacks", rollbacks or 0, 0)
        if self.run.fitting:
            raise ValueError("replay cannot be called during fit, since it takes the model back to an earlier step.")
        with self._session():
            record = Record(saver, int(step), rollbacks)
            replay = self._loop(Replay, data, validation, None, record.steps, record.epochs)
            return replay.to_step(int(step), record, saver)

    def validate(
        self, data: Iterable[Any] | Mapping[str, Iterable[Any]], *, batches: int | None = None, name: str = "val"
    ) -> dict[str, float]:
        """Run the validation step over `data` with the current weights, and return the scores. Nothing is logged.

        Callbacks' validation hooks are called only if `name` is `"val"` and `fit` is not running. `on_batch` is always
        called.

        Args:
            data: A `Loader`, any other iterable of batches, or a dict of several such sets by name.
            batches: The most batches that each rank reads. The default is all of them.
            name: The prefix of the scores' names. With `"test"`, the loss is `"test/loss"`.

        Returns:
            Each score over all ranks, by name.
        """
        if not isinstance(name, str) or not name:
            raise ValueError(f"name is {name!r}; it must be a word such as 'test'.")
        with self._session():
            self._initializer.check_is_set()
            self.run.fire("setup")
            tells_callbacks = name == "val" and not self.run.fitting  # They would take it for the run's own.
            validation = self._validation(data, _limit(batches), name=name, tells_callbacks=tells_callbacks)
            scores = validation.score()
            assert scores is not None
            if tells_callbacks:
                self.run.fire("on_validation_end", scores)
        return scores

    def predict(
        self,
        data: Iterable[Any],
        step: Callable[..., Any] | None = None,
        *,
        batches: int | None = None,
        weights: str | None = None,
    ) -> list[Any]:
        """Run the model over `data` in eval mode, without gradients, and return its outputs.

        Args:
            data: A `Loader`, or any other iterable of batches. Over all ranks, each sample of a `Loader` is in exactly
                one batch.
            step: A function `step(model, batch)` that returns the output. The default calls `model(batch)`.
            batches: The most batches that each rank reads. The default is all of them.
            weights: The name of other weights to use, such as `"ema"`. See `Run.weight_variants`.

        Returns:
            One output for each of this rank's batches, with its tensors on the CPU.
        """
        with self._session():
            self._initializer.check_is_set()
            self.run.fire("setup")
            bound = BoundStep(step or (lambda model, batch: model(batch)), self.run, self._dtype, compile=False)
            feed = Feed(data, self.run.ranks, self.run.seed)
            return predict(self.run, self.run.strategy, feed, bound, _limit(batches), weights)

    def _loop(
        self,
        kind: type[AnyLoop],
        data: Iterable[Any],
        validation: ValidationData | None,
        saver: Saver | None,
        steps: int | None,
        epochs: int | None,
    ) -> AnyLoop:
        if not self._updater.phases:
            raise ValueError("This trainer has no optimizer, so it can only validate and predict.")
        limit = self._loop_options.validation_batches
        return kind(
            self.run,
            self._state,
            self._loop_options,
            feed=Feed(data, self.run.ranks, self.run.seed),
            initializer=self._initializer,
            updater=self._updater,
            validation=None if validation is None else self._validation(validation, limit),
            saver=saver,
            preemption=self._preemption,
            steps=steps,
            epochs=epochs,
        )

    def _validation(self, data: ValidationData, limit: int | None, **options: Any) -> Validation:
        feeds = feeds_by_name(data, self.run)
        return Validation(
            self.run, self.run.strategy, feeds, self._validation_step, self._metric_objects, limit, **options
        )

    def _needs_saver(self, purpose: str) -> Saver:
        if self._saver is None:
            raise ValueError(f"This trainer has no checkpointer {purpose}.")
        return self._saver

    @contextmanager
    def _session(self) -> Iterator[None]:
        with failures.reported_to_all_ranks(), readable_errors(), self._kernels():
            yield


def _limit(batches: int | None) -> int | None:
    if batches is None:
        return None
    check_count("batches", batches, 0)
    return int(batches)
