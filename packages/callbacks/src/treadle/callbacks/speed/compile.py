from collections.abc import Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import nn

from treadle.callbacks.checks import check_integer, find_modules
from treadle.trainloop import Callback, Run, StepResult


class Compile(Callback, stored_as="compile"):
    """Applies `torch.compile` to the model or to some of its modules, from a chosen step on.

    Only each module's `forward` is replaced, and its hooks and other methods stay uncompiled. Nothing is wrapped, so
    the keys of the state dict do not change. The modules are uncompiled again when `fit` returns or raises.

    Args:
        modules: The name of a submodule, a module outside the model such as a loss, or a list of these. "" is the
            whole model, and "blocks.*" is each child of `blocks`.
        start: The number of steps to run uncompiled, so that errors show without a wait for the compiler. A run that
            resumes after this step compiles at once.
        cache_limit: How many versions of a `forward` may be compiled, for different shapes and modes. Further versions
            run uncompiled. The default is torch's `recompile_limit`, which all modules of one class share.
        backend: The backend of `torch.compile`.
        **options: Further arguments of `torch.compile`. `dynamic` is False unless you set it.
    """

    draws_random = False
    makes_requests = False

    def __init__(
        self,
        modules: str | nn.Module | Sequence[str | nn.Module] = "",
        *,
        start: int = 0,
        cache_limit: int | None = None,
        backend: Any = "inductor",
        **options: Any,
    ) -> None:
        self._wanted = [modules] if isinstance(modules, str | nn.Module) else list(modules)
        if not self._wanted:
            raise ValueError('Compile got no modules. Name some, or pass "" for the whole model.')
        self._start = check_integer("start", start, 0)
        self._cache_limit = None if cache_limit is None else check_integer("cache_limit", cache_limit)
        self._options = {"backend": backend, "dynamic": False, **options}
        self._modules: list[nn.Module] = []
        self._undo: ExitStack | None = None

    def setup(self, run: Run) -> None:
        self._modules = []
        for wanted in self._wanted:
            for module in find_modules(run.model, wanted) if isinstance(wanted, str) else [wanted]:
                if type(module).forward is nn.Module.forward and "forward" not in vars(module):
                    label = repr(wanted) if isinstance(wanted, str) else type(wanted).__name__
                    raise ValueError(f"{label} has no forward to compile. Name its children, as in 'blocks.*'.")
                self._modules.append(module)
        try:
            torch.compile(_trial_function, **self._options)
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"torch.compile refuses these options: {error}") from error

    def on_fit_start(self, run: Run) -> None:
        if run.step < self._start and self._options["backend"] == "inductor":
            # A missing compiler would otherwise end the run at step `start`.
            with run.evaluating():
                torch.compile(_trial_function, **self._options)(torch.ones(2, device=run.device))
        self._compile_if_due(run)

    def on_restore(self, run: Run) -> None:
        self._compile_if_due(run)

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        self._compile_if_due(run)

    def _compile_if_due(self, run: Run) -> None:
        # Compiled code rounds differently, so the step alone decides. A rollback to before `start` undoes it.
        if run.step < self._start:
            self.teardown(run)
        elif self._undo is None:
            self._undo = undo = ExitStack()
            if self._cache_limit is not None:
                config = torch._dynamo.config
                overall = max(self._cache_limit, config.accumulated_recompile_limit)
                undo.enter_context(config.patch(recompile_limit=self._cache_limit, accumulated_recompile_limit=overall))
            for module in dict.fromkeys(self._modules):
                self._compile_forward(module, undo)

    def _compile_forward(self, module: nn.Module, undo: ExitStack) -> None:
        # `Module.compile` will not do: it has no inverse, and silently skips torch's own classes, such as `Sequential`.
        attributes = vars(module)
        if (patched := attributes.get("forward")) is not None:
            attributes["forward"] = torch.compile(patched, **self._options)
            undo.callback(attributes.update, forward=patched)
        else:  # As a bound method, so that a deep copy of the module runs with the copy's weights.
            attributes["forward"] = MethodType(torch.compile(type(module).forward, **self._options), module)
            undo.callback(attributes.pop, "forward")

    def teardown(self, run: Run) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None


def _trial_function(values: torch.Tensor) -> torch.Tensor:
    return values * 2 + 1
