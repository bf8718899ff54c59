"""The state of a run, as callbacks and step functions see it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.trainloop import generators
from treadle.trainloop.batches import batch_size
from treadle.trainloop.callback import Callback, Media, overrides, unique_names
from treadle.trainloop.checks import Checks
from treadle.trainloop.engines import Engine
from treadle.trainloop.metrics import Metrics
from treadle.trainloop.ranks import Ranks
from treadle.trainloop.step import StepResult

_PART_OF_THE_STEP = ("on_batch", "before_update")
_COUNTERS = ("step", "epoch", "samples", "rollbacks")


class Requests(NamedTuple):
    """What any rank has asked for, as `Run.take_requests` returns it. Read the fields by name.

    Attributes:
        unfinished: With `stop`: the run has further to go, so its process should exit as `Preempted`.
        rollback: The number of bad steps to go back over, or 0.
    """

    checkpoint: bool = False
    stop: bool = False
    unfinished: bool = False
    validation: bool = False
    rollback: int = 0


NO_REQUESTS = Requests()


class Run:
    """Where training stands, and what callbacks may ask of it.

    `Trainer` makes one. A hand-written loop can too: enter it, load `entries()` from a checkpoint, call `start`, call
    `start_step`, `approve_update` and `end_step` in each step, and `finish` after the last. A loop that acts on
    `take_requests` says so with `can_checkpoint` and `can_validate`; callbacks that depend on them refuse otherwise.

    Attributes:
        model: The user's own model.
        optimizers: By phase name.
        callbacks: By checkpoint entry name.
        ranks: Talks to the other ranks.
        rank: This process's number, from 0.
        world_size: How many ranks there are.
        is_main: Whether this is rank 0.
        device: Where this rank trains.
        step: Steps done.
        steps: The budget in steps, if it is known.
        epoch: Epochs done.
        samples: Samples trained on, by all ranks.
        phase: The name of the phase being updated.
        loss: The last step's mean loss over all ranks, of the first phase. It is the same number on each.
        skipped: Whether that phase's update was skipped.
        metrics: Means for the next report, under `train/`; during validation, those of the pass.
        logged: The latest value of everything logged by this process.
        weight_variants: Other weights to validate with: per name, a function that returns a context in which the
            model holds them. A callback adds to it in `setup`.
        fitting: Whether training is under way, rather than validation or prediction alone.
        resumed: Whether steps or logs came before this call of `fit`.
        rollbacks: How many there were. A rollback does not undo the count.
        can_checkpoint: Whether `request_checkpoint` and `request_rollback` have a checkpointer to act on.
        rollback_reach: How many bad steps the checkpoints that are kept on schedule are sure to reach behind.
        can_validate: Whether validation runs at intervals during training.
        closing_validation: Whether the latest validation was made only because the run ended. Ignore it in what
            steers training, as the run may be extended.
        data_wait_s: Seconds that this process has waited for training data.
        checkpoint_stall_s: Seconds that this process has waited for saves.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        steps: int | None = None,
        log_every: int = 50,
        seed: int = 0,
        ranks: Ranks | None = None,
        can_checkpoint: bool = False,
        can_validate: bool = False,
    ) -> None:
        if log_every < 1:
            raise ValueError(f"log_every is {log_every}; it must be at least 1.")
        self.model = model
        self.optimizers: dict[str, Optimizer] = {} if optimizer is None else {"main": optimizer}
        self.callbacks = unique_names(callbacks)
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
        self.rollback_reach = math.inf
        self.data_wait_s = self.checkpoint_stall_s = 0.0
        self.metrics = Metrics(self.ranks)
        self.logged: dict[str, float] = {}
        self.weight_variants: dict[str, Callable[[], AbstractContextManager[Any]]] = {}

        self._engine = Engine(model, self.ranks)
        self._hooks: dict[str, tuple[list[Callable[..., None]], bool]] = {}
        self._checks = Checks(self.ranks)
        self._requests = NO_REQUESTS
        self._logged_at: dict[str, int] = {}
        self._held: str | None = None
        self._is_set_up = False

    # For callbacks and step functions.

    def log(self, scalars: Mapping[str, float]) -> None:
        """Hand numbers to the loggers now, as they are. For means over steps and ranks, use `metrics.add`."""
        scalars = {name: float(value) for name, value in scalars.items()}
        self.logged.update(scalars)
        self._logged_at.update(dict.fromkeys(scalars, self.step))
        self.fire("on_log", scalars)

    def log_media(self, name: str, media: Media) -> None:
        """Hand a picture, sound or text to the loggers."""
        self.fire("on_media", name, media)

    def request_checkpoint(self) -> None:
        """Save before the next step."""
        self._requests = self._requests._replace(checkpoint=True)

    def request_validation(self) -> None:
        """Validate before the next step, if there is validation data and this step has not been validated."""
        self._requests = self._requests._replace(validation=True)

    def request_stop(self, *, unfinished: bool = False) -> None:
        """Save and stop before the next step. `fit` then returns, or raises `Preempted` if the run is unfinished."""
        self._requests = self._requests._replace(stop=True, unfinished=self._requests.unfinished or unfinished)

    def request_rollback(self, bad_steps: int = 1) -> None:
        """Go back to the newest checkpoint from before the last `bad_steps` steps, and never use their batches."""
        if bad_steps < 1:
            raise ValueError(f"bad_steps is {bad_steps}; it must be at least 1.")
        self._requests = self._requests._replace(rollback=max(self._requests.rollback, bad_steps))

    def check_finite(self, value: Tensor, *, then: Callable[[float], None] | None = None) -> None:
        """In `before_update`, on every rank: skip the update unless the scalar `value` is finite on all of them.

        It is read in the step's one sync with the device. `then` gets its mean over the ranks, and may raise. It is
        not called after an fp16 overflow, which the scaler handles.
        """
        self._checks.pending.append((value, then))

    @contextmanager
    def evaluating(self, weights: str | None = None) -> Iterator[None]:
        """Use the model without affecting training: eval mode, no gradients, generators forked and seeded by step.

        `weights` names one of `weight_variants`, such as "ema". Under FSDP every rank must enter, and all must call
        the blocks named by `shard=` alike.
        """
        with (
            generators.forked(self.device, generators.derive(self.seed, "evaluating", self.rank, self.step)),
            eval_mode(self.model),
            torch.no_grad(),
            self._holding(weights),
            self._engine.gathered(),
        ):
            yield

    def full_weights(self, weights: str | None = None) -> dict[str, Tensor]:
        """A CPU copy of the model's whole state dict, or of a variant's. Under FSDP every rank must call it."""
        with self._engine.scattered(), self._holding(weights):
            return self._engine.full_weights()

    # For the loop that drives the run.

    def __enter__(self) -> Self:
        self._set_up()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.fitting = False
        with ExitStack() as stack:
            for callback in reversed(self.callbacks.values()):
                stack.callback(callback.teardown, self)

    def entries(self) -> dict[str, Any]:
        """What to checkpoint beside the model and optimizer: the counters, the metrics and each stateful callback."""
        stateful = overrides(list(self.callbacks.values()), "state_dict")
        callbacks = {name: each for name, each in self.callbacks.items() if any(each is one for one in stateful)}
        return {"run": self, "metrics": self.metrics, **callbacks}

    def start(self) -> None:
        """Begin training, after any checkpoint is loaded."""
        self.fitting = True
        self.resumed = self.resumed or self.step > 0
        if self.resumed:
            self.fire("on_restore")
        self.fire("on_fit_start")
        if not self.resumed:
            sizes = [(parameter.numel(), parameter.requires_grad) for parameter in self.model.parameters()]
            total, trainable = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
            self.log({"parameters/total": total, "parameters/trainable": trainable})
            self.log_media("torch_version", Media("text", str(torch.__version__)))

    def start_step(self, batch: Any) -> None:
        """Call before the forward pass."""
        self.fire("on_step_start")
        self.fire("on_batch", batch)

    def approve_update(self, loss: Tensor) -> bool:
        """Call after `backward`, on every rank. Step the optimizer only if it returns True."""
        self.fire("before_update", self.optimizers[self.phase])
        (self.loss,) = self._checks.read([], loss)
        self.skipped = not (self._checks.judge() and math.isfinite(self.loss))
        return not self.skipped

    def end_step(self, batch: Any, result: StepResult) -> None:
        """Call after the optimizer has stepped, or has been skipped."""
        size = batch_size(batch)
        self.samples += size * self.world_size
        if not self.skipped:
            for name, value in {"loss": result.loss, **(result.metrics or {})}.items():
                self.metrics.add(name, value, weight=size if result.weight is None else result.weight)
        self._advance(batch, result)

    def end_validation(self, metrics: Mapping[str, float]) -> None:
        """Call on every rank, with the means over all of them, under names such as "val/loss". They are logged too."""
        metrics = {name: float(value) for name, value in metrics.items()}
        self.log(metrics)
        self.fire("on_validation_end", metrics)

    def take_requests(self) -> Requests:
        """What any rank has requested since the last call. Every rank must call it."""
        requests, self._requests = self._requests, NO_REQUESTS
        if self.world_size == 1:
            return requests
        checkpoint, stop, unfinished, validation, rollback = self.ranks.maximum(requests)
        return Requests(bool(checkpoint), bool(stop), bool(unfinished), bool(validation), rollback)

    def finish(self) -> None:
        """Call after the last step."""
        self._report()
        self.fire("on_fit_end")

    def fire(self, hook: str, *arguments: Any) -> None:
        """Call the hook of that name on each callback, with the run and then `arguments`.

        A hand-written loop needs it only for the hooks that the methods above leave out, such as `on_epoch_end`.
        """
        if not self.callbacks:
            return
        if hook not in self._hooks:
            callbacks = overrides(list(self.callbacks.values()), hook)
            fork = hook not in _PART_OF_THE_STEP and any(callback.draws_random for callback in callbacks)
            self._hooks[hook] = [getattr(callback, hook) for callback in callbacks], fork
        methods, fork = self._hooks[hook]
        if methods:
            with generators.forked(self.device) if fork else nullcontext():
                for method in methods:
                    method(self, *arguments)

    def state_dict(self) -> dict[str, Any]:
        """The counters."""
        return {name: getattr(self, name) for name in _COUNTERS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        for name in _COUNTERS:
            setattr(self, name, state[name])

    # For the rest of this package.

    def _set_up(self) -> None:
        """Call each callback's `setup`, the first time only."""
        if not self._is_set_up:
            self.fire("setup")
            self._is_set_up = True

    @contextmanager
    def _holding(self, weights: str | None) -> Iterator[None]:
        """The model holds a variant's weights, or with None whichever it holds already."""
        if weights is None or weights == self._held:
            yield
            return
        if weights not in self.weight_variants:
            raise ValueError(f"This run has no weights called {weights!r}; it has {list(self.weight_variants)}.")
        if self._held is not None:
            raise ValueError(f"The model cannot take the weights {weights!r} while it holds {self._held!r}.")
        self._held = weights
        try:
            with self._engine.scattered(), self.weight_variants[weights]():
                yield
        finally:
            self._held = None

    def _advance(self, batch: Any, result: StepResult) -> None:
        self.step += 1
        self.fire("on_step_end", batch, result)
        if self.step % self.log_every == 0:
            self._report()
            self.metrics.clear()

    def _report(self) -> None:
        if not (means := self.metrics.compute()):
            return
        scalars = {f"train/{name}": value for name, value in means.items()}
        for phase, optimizer in self.optimizers.items():
            prefix = "lr" if len(self.optimizers) == 1 else f"lr/{phase}"
            for index, group in enumerate(optimizer.param_groups):
                name = prefix if len(optimizer.param_groups) == 1 else f"{prefix}/{group.get('name', index)}"
                scalars[name] = group["lr"]
        self.log(scalars)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards give each submodule back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Parents come first, so each child has the last word. Some modules do work in train(), so it is called.
        for module, training in modes:
            if module.training != training:
                module.train(training)
