"""The sizes of weights and gradients."""

import logging
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.callbacks.arguments import listed, whole
from treadle.callbacks.gradients.norms import norms, with_gradients
from treadle.trainloop import Callback, Run, StepResult

log = logging.getLogger("treadle.callbacks")


class NormMonitor(Callback, stored_as="norm_monitor"):
    """Logs the L2 norms `weight_norm` and `grad_norm`, and `weight_norm/<layer>` and `grad_norm/<layer>`.

    A report waits for the device once. It warns of each weight that is not finite, by name. Weights are measured after
    the update. List it before `GradClip` to see the gradients before they are clipped.

    Args:
        every: Steps between reports.
        depth: Group layers by this many parts of their names; 0 gives only the totals. By default a layer is a module
            with parameters of its own.
    """

    draws_random = False

    def __init__(self, every: int = 100, *, depth: int | None = None) -> None:
        self._every = whole("every", every)
        self._depth = None if depth is None else whole("depth", depth, 0)
        self._names: dict[Tensor, str] = {}
        self._gradients: dict[str, tuple[list[str], Tensor]] = {}

    def setup(self, run: Run) -> None:
        self._names = {
            parameter: name.replace("_orig_mod.", "")
            for name, parameter in run.model.named_parameters()
            if parameter.is_floating_point() or parameter.is_complex()
        }
        if not self._names:
            raise ValueError("NormMonitor has nothing to measure: the model has no parameters.")

    def before_update(self, run: Run, optimizer: Optimizer) -> None:
        if (run.step + 1) % self._every == 0:
            parameters, gradients = with_gradients(optimizer)
            if gradients:
                names = [self._names.get(parameter, "outside_the_model") for parameter in parameters]
                self._gradients[run.phase] = names, norms(gradients, 2, run.device)

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if run.step % self._every:
            return
        measured = [("weight_norm", list(self._names.values()), norms(list(self._names), 2, run.device))]
        measured += [("grad_norm", *each) for each in self._gradients.values()]
        self._gradients = {}
        sizes = torch.cat([values for _, _, values in measured]).tolist()
        labels = [(kind, name) for kind, names, _ in measured for name in names]

        parts: dict[str, list[float]] = defaultdict(list)
        bad = []
        for (kind, name), size in zip(labels, sizes, strict=True):
            parts[kind].append(size)
            if layer := ".".join((name.split(".")[:-1] or [name])[: self._depth]):
                parts[f"{kind}/{layer}"].append(size)
            if kind == "weight_norm" and not math.isfinite(size):
                bad.append(name)
        run.log({name: math.hypot(*each) for name, each in parts.items()})
        if bad and run.is_main:
            log.warning("After step %d these weights are not finite: %s.", run.step, listed(bad, len(bad)))
