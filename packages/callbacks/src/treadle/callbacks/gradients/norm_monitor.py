import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.callbacks.checks import check_integer, log
from treadle.callbacks.gradients.norms import norms, parameters_and_gradients
from treadle.trainloop import Callback, Run, StepResult


class NormMonitor(Callback, stored_as="norm_monitor"):
    """Logs the L2 norms of the weights and of the gradients, in total and for each layer.

    The names are `weight_norm`, `grad_norm`, `weight_norm/<layer>` and `grad_norm/<layer>`. Weights are measured after
    the update, and a warning names any that are not finite. Each report synchronises with the device once. List this
    callback before `GradClip` to see the gradients before they are clipped.

    Args:
        every: The number of steps between reports.
        depth: Group layers by this many leading parts of their dotted names. 0 logs only the totals. By default, each
            module that has parameters of its own is a layer.
    """

    draws_random = False
    makes_requests = False
    in_replay = False

    def __init__(self, every: int = 100, *, depth: int | None = None) -> None:
        self._every = check_integer("every", every)
        self._depth = None if depth is None else check_integer("depth", depth, 0)
        self._gradient_norms: dict[str, tuple[list[str], Tensor]] = {}  # By phase: parameters' names, and their norms.

    def setup(self, run: Run) -> None:
        if not _names_of_parameters(run):
            raise ValueError("NormMonitor has nothing to measure: the model has no parameters.")

    def before_update(self, run: Run, optimizer: Optimizer) -> None:
        if (run.step + 1) % self._every == 0:
            parameters, gradients = parameters_and_gradients(optimizer)
            if gradients:
                known = _names_of_parameters(run)
                names = [known.get(parameter, "outside_the_model") for parameter in parameters]
                self._gradient_norms[run.phase] = names, norms(gradients, 2, run.device)

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if run.step % self._every:
            return
        known = _names_of_parameters(run)
        measured = [("weight_norm", list(known.values()), norms(list(known), 2, run.device))]
        measured += [("grad_norm", *each) for each in self._gradient_norms.values()]
        self._gradient_norms = {}
        values = torch.cat([each for _, _, each in measured]).tolist()
        labels = [(kind, name) for kind, names, _ in measured for name in names]

        by_log_name: dict[str, list[float]] = defaultdict(list)
        not_finite = []
        for (kind, name), norm in zip(labels, values, strict=True):
            by_log_name[kind].append(norm)
            if layer := ".".join((name.split(".")[:-1] or [name])[: self._depth]):
                by_log_name[f"{kind}/{layer}"].append(norm)
            if kind == "weight_norm" and not math.isfinite(norm):
                not_finite.append(name)
        run.log({name: math.hypot(*each) for name, each in by_log_name.items()})
        if not_finite and run.is_main:
            log.warning("After step %d these weights are not finite: %s.", run.step, ", ".join(not_finite))


def _names_of_parameters(run: Run) -> dict[Tensor, str]:
    """Look them up for each report, since a layer may be added during the run."""
    return {
        parameter: name.replace("_orig_mod.", "")
        for name, parameter in run.model.named_parameters()
        if parameter.is_floating_point() or parameter.is_complex()
    }
