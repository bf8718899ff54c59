"""Everything that a checkpoint of a run holds, and whether a run may go on from it."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.amp.grad_scaler import GradScaler

from treadle.trainloop.generators import GlobalGenerators
from treadle.trainloop.loader import Position
from treadle.trainloop.preemption import Preemption
from treadle.trainloop.run import Run
from treadle.trainloop.update import Updater

_VERSION = 1
_KEPT = "(which is kept as the checkpoint has it)"
_STORED = ("fixed", "free", "windows", "epoch_began", "dropped", "validated", "owes_validation")


class DataPosition:
    """This rank's place in the training data."""

    per_rank = True

    def __init__(self) -> None:
        self.position = Position()

    def state_dict(self) -> dict[str, Any]:
        return self.position._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = Position(**state)

    def load_rank_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """A shared `Loader` is at one position on all ranks. For other data, `TrainingState.adopt` refuses."""
        self.load_state_dict(states[0])


class TrainingState:
    """The checkpoint's entries. It is itself the entry "trainer".

    Attributes:
        fixed: Settings that the data position depends on.
        free: Settings that may change, at the price of exactness.
        budget: The `steps` and `epochs` of the latest `fit`, or None if they are not known.
        windows: Windows of batches drawn so far, dropped ones included.
        epoch_began: The step count at the start of the current epoch.
        dropped: The numbers of the windows that rollbacks have ruled out.
        validated: The last step that was validated.
        owes_validation: Whether a preemption put off the validation that was due at this step.
        settled: Whether the last `fit` of this process ended between steps, so that the next need not load anything.
    """

    def __init__(
        self,
        run: Run,
        updaters: Sequence[Updater],
        scaler: GradScaler | None,
        extra: Mapping[str, Any],
        settings: Mapping[str, Any],
    ) -> None:
        self.run, self.updaters, self.scaler, self._settings = run, updaters, scaler, dict(settings)
        groups = [group for updater in updaters for group in updater.phase.optimizer.param_groups]
        schedulers = [updater.phase.scheduler for updater in updaters if updater.phase.scheduler is not None]
        for key in ("lr", "weight_decay"):
            values = [float(group.get(f"initial_{key}", group.get(key)) or 0) for group in groups]
            self._settings[f"{key} {_KEPT}"] = values
        for key in ("T_max", "total_steps", "total_iters"):  # torch's schedulers load their length with their state.
            if lengths := [vars(each)[key] for each in schedulers if key in vars(each)]:
                self._settings[f"the scheduler's {key} {_KEPT}"] = lengths
        self.preemption = Preemption()
        self.data, self.generators = DataPosition(), GlobalGenerators(run.device)
        self.fixed: dict[str, Any] = {}
        self.free: dict[str, Any] = {}
        self.budget: tuple[float, float] | None = None
        self.windows, self.epoch_began, self.validated = 0, 0, -1
        self.dropped: list[int] = []
        self.owes_validation = self.settled = False

        own: dict[str, Any] = {"trainer": self, "model": run.model, "data": self.data, "generators": self.generators}
        for updater in updaters:
            phase = updater.phase
            suffix = "" if len(updaters) == 1 else f".{phase.name}"
            own |= {f"optimizer{suffix}": phase.optimizer, f"scheduler{suffix}": phase.scheduler}
        own["scaler"] = scaler
        names = [*own, "run", "metrics", *(run.entries().keys() - {"run", "metrics"}), *extra]
        if taken := [name for name in names if names.count(name) > 1] + [*run.callbacks.keys() & {"run", "metrics"}]:
            raise ValueError(f"Two parts of the run would be checkpointed as {taken[0]!r}. Rename one of them.")
        self.entries = {name: entry for name, entry in (own | run.entries() | dict(extra)).items() if entry is not None}

    def adopt(self, data_settings: Mapping[str, Any], batch_size: int | None, new_data: bool) -> None:
        """Take on this run's settings. Refuse those that make the data position meaningless, and name the others."""
        run = self.run
        fixed = {"seed": run.seed, **data_settings}
        free = {"batch size": batch_size, "number of ranks": run.world_size, **self._settings}
        free["the list of callbacks"] = list(run.callbacks)
        breaking = _differences(self.fixed, fixed)
        if breaking and not new_data:
            raise ValueError(
                f"The run cannot go on from step {run.step}: {'; '.join(breaking)}. Undo that, or start a new run "
                "in another folder, or allow it with new_data to go on from the start of an epoch."
            )
        if run.is_main and (changes := dict.fromkeys(breaking + _differences(self.free, free))):
            warnings.warn(f"The run goes on from step {run.step}, but {'; '.join(changes)}.", stacklevel=5)
        if breaking:
            self.data.position = Position(self.data.position.epoch + 1)
        self.fixed = fixed
        self.free = free | {name: value for name, value in self.free.items() if name.endswith(_KEPT)}

    def last_windows(self, count: int) -> list[int]:
        """The numbers of the last `count` windows that were trained on."""
        return list(
            itertools.islice((each for each in reversed(range(self.windows)) if each not in self.dropped), count)
        )

    def state_dict(self) -> dict[str, Any]:
        phases = {each.phase.name: (each.usual_weight, each.skips_in_a_row) for each in self.updaters}
        stored = {name: getattr(self, name) for name in _STORED}
        return {"version": _VERSION, "phases": phases, "budget": self.budget, **stored}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ValueError(
                f"The checkpoint's trainer state has version {state['version']}. Upgrade treadle-trainloop."
            )
        for name in _STORED:
            setattr(self, name, state[name])
        self.budget = state.get("budget")
        for updater in self.updaters:
            updater.usual_weight, updater.skips_in_a_row = state["phases"].get(updater.phase.name, (None, 0))


def _differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**stored, **current} if stored and stored.get(name) != current.get(name)]
    return [f"{name} was {stored.get(name)} and is now {current.get(name)}" for name in names]
