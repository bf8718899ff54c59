import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Self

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
from treadle.trainloop.distributed.placement import Shard, place_model
from treadle.trainloop.distributed.ranks import Ranks
from treadle.trainloop.evaluation import EvaluationPass
from treadle.trainloop.loop import Loop, LoopOptions
from treadle.trainloop.model.modes import modes_of, set_modes, start_training
from treadle.trainloop.optimization.precision import LossScaling, deterministic_kernels, mixed_precision
from treadle.trainloop.resume.preemption import Preemption
from treadle.trainloop.resume.saver import CheckpointerProtocol, Saver
from treadle.trainloop.resume.settings import Settings
from treadle.trainloop.resume.state import TrainerState
from treadle.trainloop.run import Run
from treadle.trainloop.step import BoundStep, Phase, StepFunction
from treadle.trainloop.update import PhaseState, Updater
from treadle.trainloop.weights import WeightSwitch


class Trainer:
    """Trains a model with an optimizer and a step function, alone or under torchrun.

    Args:
        step: `step(model, batch)` or `step(model, batch, run)`. It returns the loss, a `StepResult`, or None to skip.
        scheduler: With `scheduler_every` and `monitor`, as in `Phase`.
        validation_step: By default, `step`.
        checkpointer: `fit` resumes from it, and saves to it on schedule, on request, on preemption and at the end.
        checkpoint_every: In steps.
        checkpoint_every_s: Also save when this many seconds have passed since the last save.
        extra: Further objects to checkpoint, by name: anything with `state_dict` and `load_state_dict`.
        validate_every: Steps, or "epoch", which is the default for a budget in epochs. The last step is validated too.
        validate_first: Also validate before the first step.
        validation_batches: At most this many per rank.
        log_every: Steps between reports of the training metrics.
        accumulate: Batches per step. An epoch's last step may have fewer.
        precision: "fp32", "bf16" or "fp16". The weights stay as they are; forward passes run under autocast.
        scaler: Replaces the default loss scaler of fp16.
        max_skips: Updates that may be skipped in a row for being non-finite, before `FloatingPointError`.
        compile: True, or options for `torch.compile`, to compile the step. `compile_validation` is alike.
        seed: Of the global generators, and of each `Loader` that has none of its own.
        deterministic: Use deterministic kernels, which exact resume needs on CUDA.
        device: "auto" is the model's device if that is not the CPU, and otherwise the best there is.
        strategy: Under torchrun, "ddp" or "fsdp".
        shard: The blocks that FSDP gathers one at a time: a class, a sequence of classes or modules, or a test.
            Without it the whole model is gathered for each step.
        sync_batchnorm: Take batch-norm statistics over all ranks.
        timeout_s: How long a rank waits for the others.

    Attributes:
        run: The `Run` that callbacks see.
    """

    _phases: Sequence[Phase] | None = None  # `from_phases` sets it before it calls `__init__`.

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        step: StepFunction,
        *,
        scheduler: LRScheduler | None = None,
        scheduler_every: Literal["step", "epoch"] = "step",
        monitor: str = "val/loss",
        validation_step: StepFunction | None = None,
        callbacks: Sequence[Callback] = (),
        checkpointer: CheckpointerProtocol | None = None,
        checkpoint_every: int | None = None,
        checkpoint_every_s: float | None = 900.0,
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
        shard: Shard | None = None,
        sync_batchnorm: bool = False,
        timeout_s: float = 1800.0,
    ) -> None:
        phases = self._phases or [
            Phase("main", model, optimizer, step, scheduler=scheduler, scheduler_every=scheduler_every, monitor=monitor)
        ]
        self._loop_options = LoopOptions(accumulate, validate_every, validate_first, validation_batches)
        check_count("max_skips", max_skips, 0, math.inf)
        if checkpointer is None and checkpoint_every is not None:
            raise ValueError("checkpoint_every needs a checkpointer to save to: pass checkpointer=Checkpointer(...).")
        if device == "auto":
            device = next((each.device for each in model.parameters() if not each.is_cpu), "auto")
            if isinstance(device, torch.device) and "LOCAL_RANK" in os.environ:
                device = device.type  # A script written for one GPU has put every rank's model on the first.
        ranks = Ranks(device, timeout_s=timeout_s)

        self.run = run = Run(model, callbacks=callbacks, log_every=log_every, seed=seed, ranks=ranks)
        run.optimizers = {phase.name: phase.optimizer for phase in phases}
        run.can_checkpoint = checkpointer is not None
        self._dtype, scaler = mixed_precision(precision, scaler, run.device)
        self._strategy = place_model(model, phases, ranks, strategy, shard, sync_batchnorm)
        run.weight_switch = WeightSwitch(self._strategy)
        self._kernels = deterministic_kernels if deterministic else nullcontext
        self._validation_step = BoundStep(validation_step or step, run, self._dtype, compile_validation)

        phase_states = [PhaseState(phase, BoundStep(phase.step, run, self._dtype, compile), run) for phase in phases]
        scaling = None if scaler is None else LossScaling(scaler, run.device)
        self._updater = Updater(run, self._strategy, phase_states, scaling, max_skips)
        self._state = TrainerState(run, phase_states, Settings(phases, accumulate, precision))
        entries = self._state.entries(scaler, extra or {})
        self._saver = None
        if checkpointer is not None:
            self._saver = Saver(checkpointer, run, entries, checkpoint_every, checkpoint_every_s, validate_every)
        self._preemption = Preemption()

    @classmethod
    def from_phases(cls, model: nn.Module, phases: Sequence[Phase], **options: Any) -> Self:
        """Make a trainer whose step runs several phases in order, each on the same batches.

        The options are the constructor's. The first phase's step is the default `validation_step`.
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
        validation: Iterable[Any] | None = None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        new_data: bool = False,
    ) -> Run:
        """Train until the run as a whole has done `steps` or `epochs`, going on from the newest checkpoint if any.

        Args:
            data: A `Loader`, or any iterable of batches. So is `validation`.
            new_data: If the data or seed differs from the checkpoint's, start a new epoch rather than refuse.

        Raises:
            Preempted: After saving, if SIGTERM, SIGUSR1 or Ctrl-C came before the end.
        """
        if steps is None and epochs is None:
            raise ValueError("fit needs a budget: pass steps= or epochs=.")
        for name, budget in (("steps", steps), ("epochs", epochs)):
            if budget is not None:
                check_number(name, budget, most=math.inf)
        with self._session():
            validator = None
            if validation is not None:
                validator = self._evaluation(validation, self._validation_step, self._loop_options.validation_batches)
            loop = Loop(
                self.run,
                self._state,
                self._loop_options,
                feed=Feed(data, self.run.ranks, self.run.seed),
                updater=self._updater,
                validator=validator,
                saver=self._saver,
                preemption=self._preemption,
                steps=steps,
                epochs=epochs,
            )
            loop.fit(new_data)
        return self.run

    def restore(self) -> int | None:
        """Load the newest checkpoint without training, as before `validate` or `predict`. Returns its step, if any."""
        if self._saver is None:
            raise ValueError("This trainer has no checkpointer to restore from.")
        with self._session():
            self.run.fire("setup")
            modes = modes_of(self.run.model)
            start_training(self.run.model)  # A checkpoint holds the weights as they are in training.
            try:
                return self.run.step if self._saver.load() else None
            finally:
                set_modes(modes)

    def validate(self, data: Iterable[Any], *, batches: int | None = None) -> dict[str, float]:
        """Return the means of the validation step over `data`, with the weights as they are. Nothing is logged."""
        with self._session():
            self.run.fire("setup")
            metrics = self._evaluation(data, self._validation_step, batches).validate()
            assert metrics is not None
            self.run.fire("on_validation_end", metrics)
        return metrics

    def predict(
        self,
        data: Iterable[Any],
        step: Callable[..., Any] | None = None,
        *,
        batches: int | None = None,
        weights: str | None = None,
    ) -> list[Any]:
        """Return what `step(model, batch)` gives for each of this rank's batches, on the CPU.

        The default step is `model(batch)`. Over all ranks, each sample of a `Loader` is in exactly one batch. `weights`
        names a variant, such as "ema".
        """
        with self._session():
            self.run.fire("setup")
            bound = BoundStep(step or (lambda model, batch: model(batch)), self.run, self._dtype, compile=False)
            return self._evaluation(data, bound, batches).predict(weights)

    def _evaluation(self, data: Iterable[Any], step: BoundStep, limit: int | None) -> EvaluationPass:
        if limit is not None:
            check_count("batches", limit, 0)
            limit = int(limit)
        return EvaluationPass(self.run, self._strategy, Feed(data, self.run.ranks, self.run.seed), step, limit)

    @contextmanager
    def _session(self) -> Iterator[None]:
        with failures.reported_to_all_ranks(), readable_errors(), self._kernels():
            yield
