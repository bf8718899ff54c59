"""One phase's update: accumulate over a window of batches, check once, then step or skip on all ranks."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from treadle.trainloop.batches import batch_size
from treadle.trainloop.engines import stored_buffers
from treadle.trainloop.loader import Draw
from treadle.trainloop.metrics import widen, widest_float
from treadle.trainloop.run import Run
from treadle.trainloop.step import Phase, StepResult, as_result

log = logging.getLogger("treadle.trainloop")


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
        autocast: Callable[[], AbstractContextManager[Any]],
        scaler: GradScaler | None,
        max_skips: int,
    ) -> None:
        self.phase, self._step, self._run = phase, step, run
        self._autocast, self._scaler, self._max_skips = autocast, scaler, max_skips
        self._among_others = len(run.optimizers) > 1
        self._prefix = f"{phase.name}/" if self._among_others else ""
        optimized = [parameter for group in phase.optimizer.param_groups for parameter in group["params"]]
        self._parameters = list(dict.fromkeys([*run.model.parameters(), *optimized]))
        self._buffers = stored_buffers(run.model)
        self.usual_weight: float | None = None
        self.skips_in_a_row = 0
        self.unscaled = False

    def __call__(self, window: Sequence[Draw]) -> tuple[StepResult, float, int, bool]:
        """Returns this rank's last result, the mean loss, the samples of all ranks, and whether the update was made."""
        run, phase = self._run, self.phase
        run.phase = phase.name
        # A NaN that reached a running mean would outlast the skipped update.
        buffers_before = [buffer.clone() for buffer in self._buffers()]

        results: list[tuple[StepResult | None, Any, int]] = []
        with run._engine.only(phase) if self._among_others else nullcontext():
            for draw in window:
                run._engine.backward(phase, lambda: self._forward(draw, len(window), results), draw is window[-1])  # noqa: B023
        totals = self._totals(results)
        overflow = self._finish_gradients(totals, len(window))
        run.fire("before_update", phase.optimizer)
        loss, weight, samples, problem = self._check(totals, overflow)

        if problem is None:
            phase.optimizer.step()
            self._record(results, loss, weight)
        else:
            for buffer, before in zip(self._buffers(), buffers_before, strict=True):
                buffer.copy_(before)
            self._report_skip(problem)
        self.clear_gradients()
        shown = next((result for result, _, size in reversed(results) if result is not None and size), None)
        return shown or StepResult(torch.tensor(loss), weight=0), loss, samples, problem is None

    def clear_gradients(self) -> None:
        """Of the whole model, since a step may reach beyond its phase's module."""
        for parameter in self._parameters:
            parameter.grad = None

    def _forward(self, draw: Draw, window: int, results: list[tuple[StepResult | None, Any, int]]) -> Tensor | None:
        run = self._run
        result, weight, size = None, 0.0, batch_size(draw.batch) if draw.real else 0
        if draw.real or run._engine.lockstep:
            with self._autocast():
                result = as_result(self._step(draw.batch))
        if draw.real or result is not None:
            weight = _weight(result, size) if draw.real else 0.0
            results.append((result, weight, size))
        if self.usual_weight is None:
            weights = run.ranks.gather(float(weight))
            self.usual_weight = sum(weights) / len(weights) * window
            if not 0 < self.usual_weight < math.inf:
                self.usual_weight = 1.0
        if result is None:
            return None

        loss = result.loss
        result = StepResult(loss.detach(), result.weight, result.metrics, result.outputs)
        results[-1] = (result, weight, size)
        if window > 1 or run.world_size > 1:
            share = weight / self.usual_weight
            loss = loss * (share.float() if isinstance(share, Tensor) else share)
        return loss if self._scaler is None else self._scaler.scale(loss)

    def _totals(self, results: Sequence[tuple[StepResult | None, Any, int]]) -> list[Any]:
        """Mean loss, weight, samples and batches declined, over all ranks. Tensors stay on the device."""
        run = self._run
        if len(results) == 1 and run.world_size == 1 and results[0][0] is not None:
            result, weight, size = results[0]
            return [result.loss, weight, size, 0]  # type: ignore[union-attr]
        totals = [
            sum(widen(result.loss) * weight for result, weight, _ in results if result is not None),
            sum(weight for _, weight, _ in results),
            sum(size for _, _, size in results),
            sum(result is None for result, _, _ in results),
        ]
        if run.world_size > 1:
            stacked = torch.stack([self._on_device(total) for total in totals])
            dist.all_reduce(stacked)
            totals = list(stacked)
        return [self._on_device(totals[0]) / totals[1], *totals[1:]]

    def _on_device(self, value: float | Tensor) -> Tensor:
        device = self._run.device
        if isinstance(value, Tensor):
            return value.to(device, widest_float(device), non_blocking=True)
        return torch.full((), value, dtype=widest_float(device), device=device)

    def _finish_gradients(self, totals: Sequence[Any], window: int) -> list[Tensor]:
        """Unscale and reweigh the gradients. Under a scaler, returns their largest size, which shows an overflow."""
        run, weight = self._run, totals[1]
        if self._scaler is None and window == 1 and run.world_size == 1:
            return []
        optimized = (parameter for group in self.phase.optimizer.param_groups for parameter in group["params"])
        gradients = [_local(parameter.grad) for parameter in optimized if parameter.grad is not None]
        if (window > 1 or run.world_size > 1) and gradients:
            assert self.usual_weight is not None
            expected = self.usual_weight * run.world_size
            if isinstance(weight, Tensor) and not weight.is_cpu:
                torch._foreach_mul_(gradients, (expected / weight).float())
            elif (total := float(weight)) and total != expected:
                torch._foreach_mul_(gradients, expected / total)
        if self._scaler is None or not gradients:
            return []
        self._scaler.unscale_(self.phase.optimizer)
        self.unscaled = True
        filled = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return [torch.nn.utils.get_total_norm([each for each in filled if each.numel()], math.inf)]

    def _check(self, totals: Sequence[Any], overflow: Sequence[Tensor]) -> tuple[float, float, int, str | None]:
        """The step's one sync with the device. Returns the totals, and what stands against the update if anything."""
        values = [*totals, *overflow]
        # The totals are the same on every rank, and can join a mean over ranks only if it is needed for the others.
        local = not (overflow or self._run._checks)
        numbers, checks = self._run._read([value for value in values if isinstance(value, Tensor)], local)
        read = iter(numbers)
        loss, weight, samples, declined, *largest = [
            next(read) if isinstance(value, Tensor) else value for value in values
        ]
        problem: str | None
        if declined:
            problem = _DECLINED
        elif weight == 0:
            problem = _WEIGHTLESS
        elif largest and not math.isfinite(largest[0]) and math.isfinite(loss):
            problem = _OVERFLOW
        else:
            passed = (bool(largest) and not math.isfinite(largest[0])) or self._run._judge(checks)
            problem = "the loss is not finite" if not math.isfinite(loss) else None if passed else _FAILED_CHECK
        return math.nan if declined else loss, weight, round(samples), problem

    def _record(self, results: Sequence[tuple[StepResult | None, Any, int]], loss: float, weight: float) -> None:
        run, prefix = self._run, self._prefix
        self.usual_weight, self.skips_in_a_row = weight / run.world_size, 0
        run.metrics.add(prefix + "skipped", 0.0)
        run.metrics.add(prefix + "loss", loss, self.usual_weight)
        for result, own_weight, size in results:
            if result is not None and result.metrics and size:
                for name, value in result.metrics.items():
                    run.metrics.add(prefix + name, value, own_weight)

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


_DECLINED = "a step returned None"
_WEIGHTLESS = "its batches have no weight"
_OVERFLOW = "the fp16 gradients overflowed"
_FAILED_CHECK = "a callback found a value that is not finite"


def _weight(result: StepResult | None, size: int) -> Any:
    if result is None or result.weight is None:
        return size
    return widen(result.weight).reshape(()) if isinstance(result.weight, Tensor) else result.weight


def _local(gradient: Tensor) -> Tensor:
    """This rank's part of a sharded gradient."""
    local: Tensor = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return local
