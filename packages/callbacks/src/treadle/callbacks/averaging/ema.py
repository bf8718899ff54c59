from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.optim import Optimizer

from treadle.callbacks.averaging.average import VERSION, WeightAverage, check_version, power_decay, power_exponent
from treadle.callbacks.checks import check_integer
from treadle.trainloop import Callback, Run, StepResult


class EMA(Callback, stored_as="ema"):
    """Keeps an exponential moving average (EMA) of the model's weights, updated after each step that is not skipped.

    The average is in float32, is sharded as the parameters are, and is available under the name "ema". Validation
    then reports `val_ema/...` beside `val/...`. `run.evaluating("ema")` puts the average into the model for a block
    of code, and `run.full_weights("ema")` returns a copy. A second EMA in the same run is called "ema_2".

    Args:
        decay: The share of the old average that each update keeps. The default is 0.999, unless `sigma_rel` is given.
        sigma_rel: Use a power-function average instead, whose window grows with the run. This is the window's standard
            deviation as a fraction of the updates so far, usually 0.05 to 0.1. The first update copies the weights,
            and update n keeps `(n / (n + 1)) ** (γ + 1)`, with the γ that gives this width.
        warmup: With `decay`, update n keeps `min(decay, n / (n + warmup))`, so that the average soon forgets the
            initial weights. 0 turns the warm-up off.
        modules: The name of the submodule to average, or a list of names. "" is the whole model, and "blocks.*" is
            each child of `blocks`.
        average_buffers: Also average floating-point buffers, such as batch norm statistics. If False, the averaged
            model uses the buffers of the training model.

    Attributes:
        updates: How many updates the average has had. Skipped steps do not count.
    """

    draws_random = False
    makes_requests = False

    def __init__(
        self,
        decay: float | None = None,
        *,
        sigma_rel: float | None = None,
        warmup: int = 10,
        modules: str | Sequence[str] = "",
        average_buffers: bool = True,
    ) -> None:
        if decay is not None and sigma_rel is not None:
            raise ValueError("EMA takes either decay or sigma_rel, and not both.")
        self._decay = 0.999 if decay is None else decay
        if isinstance(decay, bool) or not 0 <= self._decay < 1:
            raise ValueError(f"decay is {decay!r}; it must be at least 0 and below 1.")
        self._exponent = None if sigma_rel is None else power_exponent(sigma_rel)
        self._warmup = check_integer("warmup", warmup, 0)
        self._modules, self._average_buffers = modules, average_buffers
        is_power = sigma_rel is not None
        self.recorded_settings = {"decay": None if is_power else float(self._decay), "sigma_rel": sigma_rel}
        self._average: WeightAverage | None = None
        self.updates = self._step = 0

    def setup(self, run: Run) -> None:
        self._average = WeightAverage(run, self._modules, self._average_buffers)
        self.updates = self._step = 0
        run.weight_variants[next(name for name, each in run.callbacks.items() if each is self)] = self._swapped_in

    def _swapped_in(self) -> AbstractContextManager[None]:
        # Until the first update the average is the model, whatever has been loaded into that since `setup`.
        return self._average.swapped_in() if self._average and self.updates else nullcontext()

    def on_restore(self, run: Run) -> None:
        if self._step > run.step:  # A rollback to a checkpoint from before this callback was added.
            self.updates, self._step = 0, run.step
        self.on_fit_start(run)

    def on_fit_start(self, run: Run) -> None:
        if self._average and not self.updates:
            self._average.reset()

    def before_update(self, run: Run, optimizer: Optimizer) -> None:
        assert self._average is not None
        self._average.follow_parameters()

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        assert self._average is not None
        self._step = run.step
        if run.skipped:
            return
        count = self.updates = self.updates + 1
        if self._exponent is None:
            self._average.update(min(self._decay, count / (count + self._warmup)))
        else:
            self._average.update(0.0 if count == 1 else power_decay(count, self._exponent))

    def state_dict(self) -> dict[str, Any]:
        """Return "version", "updates", "step" and "weights".

        "weights" has the model's own keys, but only those that are averaged. For a whole state dict, merge it into
        the model's: `model.state_dict() | state["weights"]`.
        """
        weights = dict(self._average.weights) if self._average else {}
        return {"version": VERSION, "updates": self.updates, "step": self._step, "weights": weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state, "The EMA's state")
        if self._average is None:
            raise ValueError("An EMA can load its state only once it is set up: enter the Run first.")
        self._average.load(state["weights"])
        self.updates, self._step = state["updates"], state["step"]
