"""The user's step function: what it returns, the phases that a step is made of, and how it is called."""

import inspect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.trainloop.checks import check_number
from treadle.trainloop.data.batch import LoadedBatch
from treadle.trainloop.data.counting import guess_count, warn_if_guess_is_doubtful
from treadle.trainloop.distributed.tensors import is_dtensor
from treadle.trainloop.metrics import Metrics, as_scalar
from treadle.trainloop.optimization.optimizers import joined, members


@dataclass(slots=True)
class StepResult:
    """What a step function returns for one batch, when it has more to report than the loss.

    Attributes:
        loss: The batch's mean loss, as a scalar tensor.
        weight: How much the batch counts in gradient accumulation and in the logged means. Give the number of things
            that the loss is a mean over, such as tokens or unmasked pixels. The default is the number of samples that
            the loader collated, or for other data the length of the batch's first tensor.
        metrics: Further values to log, by name. A scalar is averaged with `weight`, and a `Binned` is averaged in bins.
            Under the name of one of the trainer's metric objects, give the arguments of its `update`: a tuple, a dict
            of keyword arguments, a single value, or a list of tuples for several calls.
        outputs: Anything that callbacks should see, such as predictions. The trainer does not use it.
        variants: During validation, the same batch's result with each of `Run.weight_variants`, such as `"ema"`. The
            trainer fills it in.
    """

    loss: Tensor
    _: KW_ONLY
    weight: float | Tensor | None = None
    metrics: Mapping[str, Any] | None = None
    outputs: Any = None
    variants: Mapping[str, "StepResult"] = field(default_factory=dict, init=False)


StepFunction = Callable[..., Tensor | StepResult | None]
"""The type of a step function: `step(model, batch)` or `step(model, batch, run)`.

It returns the batch's mean loss as a scalar tensor, a `StepResult`, or None to skip the update on all ranks. It gets
the `Run` if it has a third positional parameter that has no default, or that is named `run`.
"""


@dataclass(frozen=True)
class Phase:
    """One backward pass and one optimizer update within a step, for `Trainer.from_phases`.

    A GAN has two phases: one for the generator and one for the discriminator. Each phase synchronises and clips its own
    gradients.

    Attributes:
        name: The phase's name in logs and checkpoints.
        module: The part of the model that this phase updates.
        optimizer: The optimizer of `module`'s parameters, or a list of optimizers that each hold some of them.
        step: The phase's step function. It gets the whole model, not only `module`.
        scheduler: A learning-rate scheduler, or a list of schedulers for a list of optimizers.
        start: The phase is left out until the run has done this many steps.
        scheduler_every: Whether the scheduler advances after each `"step"` or each `"epoch"`. `ReduceLROnPlateau`
            ignores this and advances after each validation.
        monitor: The name of the validation metric that `ReduceLROnPlateau` follows.
    """

    name: str
    module: nn.Module
    optimizer: Optimizer
    step: StepFunction
    _: KW_ONLY
    scheduler: LRScheduler | Sequence[LRScheduler | None] | None = None
    start: int = 0
    scheduler_every: Literal["step", "epoch"] = "step"
    monitor: str = "val/loss"

    def __post_init__(self) -> None:
        check_number("start", self.start, most=math.inf)
        if self.scheduler_every not in ("step", "epoch"):
            raise ValueError(f"scheduler_every is {self.scheduler_every!r}; choose 'step' or 'epoch'.")
        object.__setattr__(self, "optimizer", joined(self.optimizer))
        if len(optimizers := members(self.optimizer)) > 1:
            for scheduler in schedulers_of(self):
                if getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
                    raise ValueError(f"The {type(scheduler).__name__} belongs to an optimizer that is not in the list.")


def optimizers_of(phases: Sequence[Phase]) -> list[Optimizer]:
    """Return the user's own optimizers, in the order of the phases."""
    return [each for phase in phases for each in members(phase.optimizer)]


def schedulers_of(phase: Phase) -> list[LRScheduler]:
    """Return a phase's schedulers, whether it has none, one or a list."""
    given = phase.scheduler if isinstance(phase.scheduler, Sequence) else [phase.scheduler]
    return [scheduler for scheduler in given if scheduler is not None]


class BatchOutput:
    """What the forward pass of one training batch gave. It is no dataclass, so that DDP and FSDP do not look inside."""

    def __init__(self) -> None:  # Python reads an attribute more slowly if the class has a default for it.
        self.result: StepResult | None = None  # What the step function returned. It is None for padding too.
        # What the batch adds to the step's gradients, before weighting, or None if it adds nothing.
        self.loss: Tensor | None = None
        self.weight: float | Tensor = 0  # How much the batch counts. Padding has none.
        self.samples = 0
        self.returned_none = False


class BoundStep:
    """A user's step function, tied to a `Run` and its model, under autocast and compiled if asked."""

    def __init__(
        self, function: Callable[..., Any], run: Any, dtype: torch.dtype | None, compile: bool | Mapping[str, Any]
    ) -> None:
        self._model, self._device = run.model, run.device
        self._has_guessed = False
        self._more_arguments = (run,) if _takes_run(function) else ()
        if compile is not False:
            # torch turns to dynamic shapes once it has seen two, so the graph in use would depend on the last restart.
            options: dict[str, Any] = {"dynamic": False, **({} if compile is True else compile)}
            function = torch.compile(function, **options)
        self._function = function if dtype is None else torch.autocast(run.device.type, dtype)(function)

    def call(self, data: Any) -> Any:
        """Return whatever the function returns for a batch."""
        return self._function(self._model, data, *self._more_arguments)

    def count(self, batch: LoadedBatch, result: StepResult | None) -> int:
        """Return how many samples a batch holds. The first time that its weight rests on a guess, check the guess."""
        if batch.samples is not None:
            return batch.samples
        if not self._has_guessed and result is not None and result.weight is None:
            self._has_guessed = True
            warn_if_guess_is_doubtful(batch.data)
        return guess_count(batch.data)

    def forward(self, batch: LoadedBatch, model_communicates: bool) -> BatchOutput:
        """Make the forward pass of a training batch. Padding is run only if other ranks wait inside the model."""
        output = BatchOutput()
        if batch.is_padding and not model_communicates:
            return output
        result = as_result(self.call(batch.data))
        if result is None and model_communicates:
            raise ValueError(
                "A step cannot return None here, because the other ranks wait for this one inside the model (shard=, "
                "strategy='own' or synced batch norm). Run the model, and return a NaN loss to skip the update."
            )
        if result is None:
            output.samples, output.returned_none = self.count(batch, None), True
        elif batch.is_padding:
            output.loss = result.loss
        else:
            output.result, output.samples = result, self.count(batch, result)
            weight = output.samples if result.weight is None else as_scalar(result.weight, self._device)
            output.weight = weight
            # A batch of no weight may have a mean of 0/0, which would spoil the other batches' gradients. So it is
            # left out, unless other ranks wait for its backward pass or reading the weight would wait for a GPU.
            if model_communicates or (isinstance(weight, Tensor) and not weight.is_cpu) or weight != 0:
                output.loss = result.loss
        return output


def as_result(returned: object) -> StepResult | None:
    """Check what a step function returned, and give it the form of a `StepResult` with a scalar loss."""
    if returned is None:
        return None
    result = StepResult(returned) if isinstance(returned, Tensor) else returned
    if not isinstance(result, StepResult) or not isinstance(result.loss, Tensor):
        raise TypeError(f"A step must return a loss tensor, a StepResult or None, not {type(returned).__name__}.")
    if type(result.loss) is not Tensor and is_dtensor(result.loss):  # As torch's `loss_parallel` gives.
        result.loss = result.loss.full_tensor()
    if result.loss.ndim:
        if result.loss.numel() != 1:
            raise ValueError(f"The loss has shape {tuple(result.loss.shape)}; reduce it to a scalar with .mean().")
        result.loss = result.loss.reshape(())
    return result


def add_to_means(means: Metrics, result: StepResult, samples: int, but: Container[str] = ()) -> None:
    """Count a batch's loss and metrics in running means, by the batch's weight. `but` names those that are no means."""
    weight = samples if result.weight is None else result.weight
    for name, value in {"loss": result.loss, **(result.metrics or {})}.items():
        if name not in but:
            means.add(name, value, weight=weight)


def _takes_run(function: Callable[..., Any]) -> bool:
    """Tell whether a step has a third argument for the `Run`. One with a default counts only if it is named `run`."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 3 or parameters[2].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[2].default is inspect.Parameter.empty or parameters[2].name == "run"
