import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.callbacks.checks import check_choice, check_integer, check_positive, join_names, log
from treadle.callbacks.gradients.norms import local_elements, norms, parameters_and_gradients
from treadle.trainloop import Callback, Run


class GradClip(Callback, stored_as="grad_clip"):
    """Clips the gradients by norm or by value, and skips updates whose gradients are not finite.

    Clipping happens once per update, after the gradients are accumulated, synced between ranks and unscaled. The norm
    before clipping is logged as `train/grad_norm`. Its largest value since the last report is `train/peak_grad_norm`,
    at the step `train/peak_grad_norm_step`. With `max_value`, these names have `grad_max` for `grad_norm`. An overflow
    under fp16 is left to the loss scaler, and does not count as a skip here.

    Args:
        max_norm: Scale the gradients down so that their total norm is at most this. `math.inf` only checks and logs.
        max_value: Clamp each element of the gradients to this absolute value. Give either this or `max_norm`.
        norm_type: The order of the norm. It may be `math.inf`.
        phase: The name of the only `Phase` to clip. By default, each phase's gradients are clipped separately.
        warn: Log a warning whenever the gradients are clipped.
        non_finite: What a NaN or infinite gradient does: "skip" skips the update, and "raise" raises
            `FloatingPointError`. Both name the affected parameters.
        max_skips: How many updates may be skipped in a row. One more raises `FloatingPointError`.
    """

    draws_random = False
    makes_requests = False

    def __init__(
        self,
        max_norm: float | None = None,
        *,
        max_value: float | None = None,
        norm_type: float = 2.0,
        phase: str | None = None,
        warn: bool = False,
        non_finite: Literal["skip", "raise"] = "skip",
        max_skips: int = 20,
    ) -> None:
        if max_norm is not None and max_value is None:
            self._limit, self._order = check_positive("max_norm", max_norm), check_positive("norm_type", norm_type)
        elif max_value is not None and max_norm is None:
            self._limit, self._order = check_positive("max_value", max_value), math.inf
        else:
            raise ValueError("GradClip needs either max_norm or max_value, and not both.")
        check_choice("non_finite", non_finite, ("skip", "raise"))
        self._by_value, self._phase, self._warn = max_value is not None, phase, warn
        self._max_skips = check_integer("max_skips", max_skips, 0) if non_finite == "skip" else 0
        self.recorded_settings = {"limit": float(self._limit), "by_value": self._by_value}
        self._skips_in_a_row: dict[str, int] = {}

    def setup(self, run: Run) -> None:
        if run.optimizers:  # A trainer that only validates has none.
            check_choice("phase", self._phase, [None, *run.optimizers])

    def on_fit_start(self, run: Run) -> None:
        if not run.optimizers:
            raise ValueError("GradClip needs the optimizer: build the run as Run(model, optimizer, ...).")

    @torch.no_grad()
    def before_update(self, run: Run, optimizer: Optimizer) -> None:
        if self._phase not in (None, run.phase):
            return
        parameters, gradients = parameters_and_gradients(optimizer)
        if not gradients:
            return
        # Measured first: clamping would hide an infinity, and scaling would spread a NaN to every parameter.
        per_parameter = norms(gradients, self._order, run.device)
        total = torch.linalg.vector_norm(per_parameter, self._order)
        run.check_finite(total, then=partial(self._report, run, parameters, per_parameter))
        if total.is_cpu and not total.item() > self._limit:
            return  # On the CPU, reading the norm waits for nothing, and saves a pass over the gradients.
        parts = [local_elements(gradient) for gradient in gradients]
        if self._by_value:
            torch._foreach_clamp_min_(parts, -self._limit)
            torch._foreach_clamp_max_(parts, self._limit)
        else:
            scale = (self._limit / total).clamp(max=1.0)
            for device in {part.device for part in parts}:
                torch._foreach_mul_([part for part in parts if part.device == device], scale.to(device))

    def _report(self, run: Run, parameters: Sequence[nn.Parameter], per_parameter: Tensor, total: float) -> None:
        """Log the total norm once the run has read it. If it is not finite, name the cause and count the skip."""
        prefix = f"{run.phase}/" if len(run.optimizers) > 1 else ""
        where = f"Step {run.step + 1}" + (f", phase {run.phase}" if prefix else "")
        if math.isfinite(total):
            self._skips_in_a_row.pop(run.phase, None)
            measure = "grad_max" if self._by_value else "grad_norm"
            run.metrics.add(prefix + measure, total)
            run.metrics.add_peak(prefix + measure, total, run.step + 1)
            if self._warn and total > self._limit and run.is_main:
                log.warning("%s: %s is %.4g, and is clipped to %g.", where, measure, total, self._limit)
            return

        names = {parameter: name for name, parameter in run.model.named_parameters()}
        bad = [
            names.get(parameter, "a parameter outside the model")
            for parameter, finite in zip(parameters, per_parameter.isfinite().tolist(), strict=True)
            if not finite
        ]
        problem = f"{where}: the gradient is not finite in {join_names(bad) or 'its total norm'}"
        skips = self._skips_in_a_row[run.phase] = self._skips_in_a_row.get(run.phase, 0) + 1
        if skips > self._max_skips:
            streak = f", after max_skips={self._max_skips} skipped updates in a row" if self._max_skips else ""
            raise FloatingPointError(f"{problem}{streak}.")
        if run.is_main:
            log.warning("%s.", problem)

    def state_dict(self) -> dict[str, Any]:
        return {"skips_in_a_row": dict(self._skips_in_a_row)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skips_in_a_row = dict(state["skips_in_a_row"])
