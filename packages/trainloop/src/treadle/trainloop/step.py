"""What a step function returns, and the phases that a step is made of."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle.trainloop.metrics import Binned

if TYPE_CHECKING:
    from treadle.trainloop.run import Run


@dataclass(slots=True)
class StepResult:
    """The outcome of one batch.

    Attributes:
        loss: The batch's mean loss, a scalar.
        weight: How much the batch counts (samples, tokens, unmasked pixels), in accumulation and in means. It defaults
            to the length of the batch's first tensor.
        metrics: Further scalar means of the batch, averaged with the same weight, or `Binned` values.
        outputs: Anything that callbacks should see.
        variants: Filled in by validation: the same batch's result under each of `Run.weight_variants`.
    """

    loss: Tensor
    _: KW_ONLY
    weight: float | Tensor | None = None
    metrics: Mapping[str, float | Tensor | Binned] | None = None
    outputs: Any = None
    variants: Mapping[str, "StepResult"] = field(default_factory=dict, init=False)


StepFunction = Callable[..., Tensor | StepResult | None]
"""`step(model, batch)` or `step(model, batch, run)`. Returning None skips the update."""


@dataclass(frozen=True)
class Phase:
    """One optimizer's share of a step.

    Attributes:
        name: Names the phase in logs and checkpoints.
        module: The part of the model that this phase updates.
        optimizer: Holds parameters of `module`.
        step: Gets the whole model, not only `module`.
        scheduler: Advances as `scheduler_every` says; `ReduceLROnPlateau` advances after each validation.
        start: The phase joins once this many steps are done.
        scheduler_every: "step" or "epoch".
        monitor: The validation metric that `ReduceLROnPlateau` follows.
    """

    name: str
    module: nn.Module
    optimizer: Optimizer
    step: StepFunction
    _: KW_ONLY
    scheduler: LRScheduler | None = None
    start: int = 0
    scheduler_every: Literal["step", "epoch"] = "step"
    monitor: str = "val/loss"

    def __post_init__(self) -> None:
        if self.scheduler_every not in ("step", "epoch"):
            raise ValueError(f"scheduler_every is {self.scheduler_every!r}; choose 'step' or 'epoch'.")


def takes_run(function: Callable[..., Any]) -> bool:
    """Whether a step has a third argument for the `Run`. One with a default counts only if it is named `run`."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 3 or parameters[2].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[2].default is inspect.Parameter.empty or parameters[2].name == "run"


def as_result(returned: object) -> StepResult | None:
    """Check what a step returned."""
    if returned is None:
        return None
    if type(returned) is Tensor and not returned.ndim:
        return StepResult(returned)
    result = StepResult(returned) if isinstance(returned, Tensor) else returned
    if not isinstance(result, StepResult) or not isinstance(result.loss, Tensor):
        raise TypeError(f"A step must return a loss tensor, a StepResult or None, not {type(returned).__name__}.")
    if result.loss.ndim:
        if result.loss.numel() != 1:
            raise ValueError(f"The loss has shape {tuple(result.loss.shape)}; reduce it to a scalar with .mean().")
        result.loss = result.loss.reshape(())
    return result


def bind(
    function: Callable[..., Any], run: "Run", dtype: torch.dtype | None, compile: bool | Mapping[str, Any] = False
) -> Callable[[Any], Any]:
    """Turn a user's function into one of the batch alone, under autocast to `dtype` and compiled, if asked."""
    model, wants_run = run.model, takes_run(function)
    if compile is not False:
        # torch turns to dynamic shapes once it has seen two, so the graph in use would depend on the last restart.
        options: dict[str, Any] = {"dynamic": False, **({} if compile is True else compile)}
        function = torch.compile(function, **options)
    bound: Callable[[Any], Any] = (lambda batch: function(model, batch, run)) if wants_run else partial(function, model)
    if dtype is None:
        return bound

    def cast(batch: Any) -> Any:
        with torch.autocast(run.device.type, dtype):
            return bound(batch)

    return cast
