"""One phase's update: accumulate over a window of batches, check once, then step or skip on all ranks."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from treadle.trainloop.batches import batch_size
from treadle.trainloop.engines import stored_buffers
from treadle.trainloop.loader import Draw
from treadle.trainloop.metrics import weighted, widen, widest_float
from treadle.trainloop.run import Run
from treadle.trainloop.step import Phase, StepResult, as_result

log = logging.getLogger("treadle.trainloop")

_DECLINED = "a step returned None"
_WEIGHTLESS = "its batches have no weight"
_OVERFLOW = "the fp16 gradients overflowed"


class _Tally:
    """What a window's batches gave. Its totals are numbers, or tensors until they are read.

    It is `pooled` if it spans several batches or ranks. Otherwise the one batch's loss and weight are the totals.
    """

    __slots__ = ("batches", "declined", "loss", "pooled", "results", "samples", "weight", "weightless")

    def __init__(self, batches: int, pooled: bool) -> None:
        self.batches, self.pooled = batches, pooled
        self.results: list[tuple[StepResult, Any]] = []
        self.loss: Any = math.nan
        self.weight: Any = 0
        self.samples: Any = 0
        self.declined: Any = 0
        self.weightless: Any = 0

    def count(self, result: StepResult | None, size: int) -> Any:
        """Take in a batch of `size` samples, and return its weight."""
        self.samples += size
        if result is None:
            self.declined += 1
            return 0
        weight: Any = result.weight
        weight = size if weight is None else widen(weight).reshape(()) if isinstance(weight, Tensor) else weight
        self.loss, self.weight = result.loss, weight
        self.results.append((result, weight))
        return weight


class Updater:
    """Each update equals that of one batch holding all the window's samples, on all ranks.

    A batch's loss is differentiated at `weight / usual_weight`, where `usual_weight` is one rank's share of the last
    update's total. That keeps gradients at their final size, as fp16 needs, and is all it takes when the total
    repeats. When it does not, the gradients are rescaled afterwards.
    """

    def __init__(
        self,
        phase: Phase,
        step: Callable[[Any], Any],
        run: Run,
        scaler: GradScaler | None,
        max_skips: int,
    ) -> None:
        self.phase, self._step, self._run = phase, step, run
        self._scaler, self._max_skips = scaler, max_skips
        self._among_others = len(run.optimizers) > 1
        self._prefix = f"{phase.name}/" if self._among_others else ""
        optimized = [parameter for group in phase.optimizer.param_groups for parameter in group["params"]]
        self._parameters = list(dict.fromkeys([*run.model.parameters(), *optimized]))
        self._buffers = stored_buffers(run.model)
        self.usual_weight: float | None = None
        self.skips_in_a_row = 0
        self.unscaled = False

    def update(self, window: Sequence[Draw]) -> tuple[StepResult, float, int, bool]:
        """Returns this rank's last result, the mean loss, the samples of all ranks, and whether the update was made."""
        run, phase = self._run, self.phase
        run.phase = phase.name
        # A NaN that reached a running mean would outlast the skipped update.
        buffers_before = [*map(Tensor.clone, self._buffers())]

        tally = _Tally(len(window), len(window) > 1 or run.world_size > 1)
        frozen = run._engine.freeze_others(phase) if self._among_others else ()
        try:
            for draw in window:
                run._engine.backward(phase, partial(self._forward, draw, tally), draw is window[-1])
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)
        if tally.pooled:
            self._pool(tally)
        overflow = None if self._scaler is None else self._unscale(self._scaler)
        run.fire("before_update", phase.optimizer)

        if (problem := self._check(tally, overflow)) is None:
            phase.optimizer.step()
            self._record(tally)
        else:
            for buffer, before in zip(self._buffers(), buffers_before, strict=True):
                buffer.copy_(before)
            self._report_skip(problem)
        self.clear_gradients()
        result = tally.results[-1][0] if tally.results else StepResult(torch.tensor(tally.loss), weight=0)
        if run.callbacks:
            result.loss = result.loss.detach()
        return result, tally.loss, tally.samples, problem is None

    def clear_gradients(self) -> None:
        """Of the whole model, since a step may reach beyond its phase's module."""
        for parameter in self._parameters:
            parameter.grad = None

    def _forward(self, draw: Draw, tally: _Tally) -> Tensor | None:
        """Run the step on one batch, and return what to differentiate."""
        result, weight = None, 0
        if draw.real or self._run._engine.lockstep:
            result = as_result(self._step(draw.batch))
        if draw.real:
            weight = tally.count(result, batch_size(draw.batch))
        if self.usual_weight is None:
            weights = self._run.ranks.gather(float(weight))
            usual = sum(weights) / len(weights) * tally.batches
            self.usual_weight = usual if 0 < usual < math.inf else 1.0
        if result is None and self._run._engine.lockstep:
            raise ValueError(
                "A step cannot return None here, because the other ranks wait for this one inside the model (FSDP or "
                "synced batch norm). Run the model, and return a NaN loss to skip the update."
            )
        if result is None or (tally.pooled and not self._run._engine.lockstep and _is_plainly_zero(weight)):
            return None
        loss = result.loss * (weight / self.usual_weight) if tally.pooled else result.loss
        return loss if self._scaler is None else self._scaler.scale(loss)

    def _pool(self, tally: _Tally) -> None:
        """Sum the tally over batches and ranks, and make the gradients those of the mean. Nothing waits for a GPU."""
        run = self._run
        loss = sum(weighted(widen(result.loss), weight) for result, weight in tally.results)
        weights = [weight for _, weight in tally.results]
        totals = [loss, sum(weights), tally.samples, tally.declined, sum(weight == 0 for weight in weights)]
        if run.world_size > 1:
            stacked = torch.stack([self._on_device(total) for total in totals])
            dist.all_reduce(stacked)
            totals = list(stacked)
        loss, tally.weight, tally.samples, tally.declined, tally.weightless = totals
        tally.loss = self._on_device(loss) / tally.weight

        if gradients := self._gradients():
            assert self.usual_weight is not None
            expected = self.usual_weight * run.world_size
            if isinstance(tally.weight, Tensor) and not tally.weight.is_cpu:
                torch._foreach_mul_(gradients, (expected / tally.weight).float())
            elif (total := float(tally.weight)) and total != expected:
                torch._foreach_mul_(gradients, expected / total)

    def _on_device(self, value: float | Tensor) -> Tensor:
        device = self._run.device
        if isinstance(value, Tensor):
            return value.to(device, widest_float(device), non_blocking=True)
        return torch.full((), value, dtype=widest_float(device), device=device)

    def _gradients(self) -> list[Tensor]:
        """The optimizer's gradients; of sharded ones, this rank's part."""
        groups = self.phase.optimizer.param_groups
        gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
        return [gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients]

    def _unscale(self, scaler: GradScaler) -> Tensor:
        """Returns the size of the largest gradient, which shows an overflow without the scaler's own sync."""
        if self._gradients():
            # A scaler sets itself up in its first scale(), which a rank that had no batch has not called.
            scaler.scale(torch.zeros((), device=self._run.device))
            scaler.unscale_(self.phase.optimizer)
            self.unscaled = True
        return self._largest_gradient()

    def _largest_gradient(self) -> Tensor:
        filled = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in self._gradients()]
        return torch.nn.utils.get_total_norm([each for each in filled if each.numel()], math.inf)

    def _check(self, tally: _Tally, overflow: Tensor | None) -> str | None:
        """Read the tally in the step's one sync with the device. Returns why not to update, if anything."""
        checks, passed, overflowed = self._run._checks, True, False
        if tally.pooled or overflow is not None or checks.pending or type(tally.weight) is not int or tally.declined:
            totals = [tally.loss, tally.weight, tally.samples, tally.declined, tally.weightless]
            tally.loss, tally.weight, samples, tally.declined, empty, largest = checks.read(totals, overflow)
            tally.samples, overflowed = round(samples), not math.isfinite(largest)
            passed = overflowed or bool(tally.declined) or not tally.weight or checks.judge()
            # The mean over a batch of no weight may be 0/0. The loss leaves it out, but the gradients might not.
            if empty and passed and not math.isfinite(checks.read([], self._largest_gradient())[0]):
                return "a batch of no weight gave gradients that are not finite"
        else:
            tally.loss = tally.loss.tolist()  # As item(), without the dispatcher's cost.
        if tally.declined or not tally.weight:
            tally.loss = math.nan
            return _DECLINED if tally.declined else _WEIGHTLESS
        if not math.isfinite(tally.loss):
            return "the loss is not finite"
        return _OVERFLOW if overflowed else None if passed else "a callback found a value that is not finite"

    def _record(self, tally: _Tally) -> None:
        metrics, prefix = self._run.metrics, self._prefix
        self.usual_weight, self.skips_in_a_row = tally.weight / self._run.world_size, 0
        metrics.add(prefix + "loss", tally.loss, weight=self.usual_weight)
        metrics.add(prefix + "skipped", 0.0)
        for result, weight in tally.results:
            if result.metrics:
                for name, value in result.metrics.items():
                    metrics.add(prefix + name, value, weight=weight)

    def _report_skip(self, problem: str) -> None:
        run = self._run
        where = f"Step {run.step + 1}" + (f", phase {self.phase.name}" if self._among_others else "")
        if run.is_main:
            log.log(logging.DEBUG if problem is _OVERFLOW else logging.WARNING, "%s is skipped: %s.", where, problem)
        run.metrics.add(self._prefix + "skipped", 1.0)
        if problem not in (_DECLINED, _WEIGHTLESS):
            self.skips_in_a_row += 1
        if self.skips_in_a_row > self._max_skips:
            raise FloatingPointError(f"{where}: {problem}, for more than max_skips={self._max_skips} steps in a row.")


def _is_plainly_zero(weight: float | Tensor) -> bool:
    """Whether the weight is zero, where that can be told without waiting for a device."""
    return (not isinstance(weight, Tensor) or weight.is_cpu) and bool(weight == 0)
