import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.callbacks.averaging import snapshots
from treadle.callbacks.averaging.average import VERSION, WeightAverage, check_version, power_decay, power_exponent
from treadle.callbacks.checks import check_integer, log
from treadle.trainloop import Callback, Run, StepResult, full_tensor

Score = TypeVar("Score")


class PostHocEMA(Callback, stored_as="post_hoc_ema"):
    """Saves snapshots of weight averages during training, so that you can choose the EMA's width after training.

    It tracks a few power-function averages, and `synthesize` combines their snapshots into an average of any other
    width. The method is from Karras et al. (2024), "Analyzing and Improving the Training Dynamics of Diffusion Models".

    Args:
        folder: The local folder to which rank 0 writes the snapshots. Each is a float32 copy of one average.
        sigma_rels: The widths of the averages to track, as for `sigma_rel` in `EMA`. They cannot change on a resume.
        update_every: Update the averages at the first optimizer update, and then at every n-th one.
        snapshot_every: The number of steps between snapshots. The last step of the run gets snapshots too.
        start: The number of steps to train before the averaging begins.
        step_size_correction: Make each update decay as much as `update_every` single updates would have. Without this,
            an average that is seldom updated is wider than its `sigma_rel`.
        modules: The submodules to average, as in `EMA`.
        average_buffers: Whether to average floating-point buffers too, as in `EMA`.
    """

    draws_random = False
    makes_requests = False
    in_replay = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        sigma_rels: Sequence[float] = (0.05, 0.1),
        update_every: int = 1,
        snapshot_every: int = 5000,
        start: int = 0,
        step_size_correction: bool = True,
        modules: str | Sequence[str] = "",
        average_buffers: bool = True,
    ) -> None:
        self._folder = Path(folder).expanduser()
        self._sigma_rels = sorted(map(float, sigma_rels))
        if not self._sigma_rels or len(set(self._sigma_rels)) < len(self._sigma_rels):
            raise ValueError(f"sigma_rels is {list(sigma_rels)}; give one or more different values.")
        self._exponents = [power_exponent(sigma_rel) for sigma_rel in self._sigma_rels]
        self._update_every = check_integer("update_every", update_every)
        self._snapshot_every = check_integer("snapshot_every", snapshot_every)
        self._start, self._step_size_correction = check_integer("start", start, 0), step_size_correction
        self._modules, self._average_buffers = modules, average_buffers
        self._averages: dict[float, WeightAverage] = {}  # By sigma_rel.
        self._updates = self._step = 0
        self._has_stepped = False

    def synthesize(self, sigma_rel: float, *, step: int | None = None) -> dict[str, Tensor]:
        """Compute the average of a given width from the snapshots. This needs only the folder, and no trainer.

        Args:
            sigma_rel: The width, as a fraction of the updates. It must be below 0.2887, the width of a plain mean.
            step: The step at which the average ends. It must have a snapshot, and is by default the last that has.

        Returns:
            The averaged tensors, in float32 on the CPU. Load them into the trained model with `strict=False`, because
            weights that were not averaged are missing.

        Raises:
            ValueError: The folder has no snapshots, has none of `step`, or has a damaged one.
        """
        return snapshots.synthesize(self._folder, sigma_rel, step)

    def sweep(
        self, sigma_rels: Iterable[float], score: Callable[[dict[str, Tensor]], Score], *, step: int | None = None
    ) -> dict[float, Score]:
        """Compute the average of each width in turn, and score it.

        Args:
            sigma_rels: The widths to try.
            score: A function that takes the result of `synthesize`, and returns a score such as a validation loss.
            step: The step at which the averages end, as in `synthesize`.

        Returns:
            What `score` returned, by width.
        """
        widths = list(sigma_rels)
        for width in widths:  # Refuse a bad one before hours are spent on the others.
            power_exponent(width)
        return {width: score(self.synthesize(width, step=step)) for width in widths}

    def setup(self, run: Run) -> None:
        self._averages = {width: WeightAverage(run, self._modules, self._average_buffers) for width in self._sigma_rels}
        self._updates = self._step = 0

    def on_restore(self, run: Run) -> None:
        if self._step > run.step:  # A rollback to a checkpoint from before this callback was added.
            self._updates, self._step = 0, run.step
        if run.is_main:
            self._set_aside_later_snapshots(run.step)

    def on_fit_start(self, run: Run) -> None:
        if run.steps and self._start >= run.steps and run.is_main:
            log.warning("PostHocEMA starts after step %d, and the run ends at step %d.", self._start, run.steps)
        self._has_stepped = False
        if run.is_main:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self._folder, os.W_OK):
                raise PermissionError(f"PostHocEMA cannot write to {self._folder}.")
            snapshots.clear_partial(self._folder)
            self._set_aside_later_snapshots(run.step)

    def _set_aside_later_snapshots(self, step: int) -> None:
        """Rename the snapshots of lost or rolled-back steps, or of another run, which would spoil the blend."""
        later = [each.path for each in snapshots.find(self._folder) if each.step > step or not self._updates]
        for path in later:
            path.replace(f"{path}.abandoned")
        if later:
            log.warning("Set aside %d snapshots in %s that do not lead up to step %d.", len(later), self._folder, step)

    def before_update(self, run: Run, optimizer: Optimizer) -> None:
        for average in self._averages.values():
            average.follow_parameters()

    def on_step_end(self, run: Run, batch: Any, result: StepResult) -> None:
        if not self._has_stepped and run.is_main:  # An extended run must leave the same files as an unbroken one.
            for snapshot in snapshots.find(self._folder, snapshots.FINAL):
                snapshot.path.unlink()
        self._step, self._has_stepped = run.step, True
        if run.step > self._start and not run.skipped:
            self._updates += 1
            if (self._updates - 1) % self._update_every == 0:
                self._update_averages()
        if run.step % self._snapshot_every == 0:
            self._write_snapshots(run, snapshots.REGULAR)

    def _update_averages(self) -> None:
        count, stride = self._updates, self._update_every
        for average, exponent in zip(self._averages.values(), self._exponents, strict=True):
            if count == 1:
                average.reset()
            elif self._step_size_correction:
                average.update((power_decay(count, exponent) * power_decay(count + stride, exponent)) ** (stride / 2))
            else:
                average.update(power_decay(count, exponent))

    def on_fit_end(self, run: Run) -> None:
        if run.step % self._snapshot_every:
            self._write_snapshots(run, snapshots.FINAL)

    def _write_snapshots(self, run: Run, prefix: str) -> None:
        """Write a snapshot of each average. They are durable before the step's checkpoint, so no resume lacks one."""
        if not self._updates:
            return
        for sigma_rel, average in self._averages.items():
            weights = {}
            for key, tensor in average.weights.items():
                full = full_tensor(tensor)
                if run.is_main:
                    weights[key] = full.to("cpu", copy=True, memory_format=torch.contiguous_format)
            if run.is_main:
                snapshots.write(self._folder, prefix, weights, run.step, self._updates, sigma_rel)
        run.ranks.barrier()

    def state_dict(self) -> dict[str, Any]:
        averages = {str(width): dict(average.weights) for width, average in self._averages.items()}
        return {"version": VERSION, "updates": self._updates, "step": self._step, "averages": averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state, "PostHocEMA's state")
        if not self._averages:
            raise ValueError("A PostHocEMA can load its state only once it is set up: enter the Run first.")
        if (stored := sorted(map(float, state["averages"]))) != self._sigma_rels:
            raise ValueError(
                f"The run has tracked sigma_rels {stored}, so it cannot go on with {self._sigma_rels}. "
                "Keep the old ones: any other width can be synthesised from them."
            )
        for width, average in self._averages.items():
            average.load(state["averages"][str(width)])
        self._updates, self._step = state["updates"], state["step"]
