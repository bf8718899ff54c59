import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from treadle.checkpointing import read_checkpoint
from treadle.flowaudio.lora import save_adapter, split_adapter
from treadle.flowaudio.model import FlowAudio
from treadle.flowaudio.training.callbacks import plain_network
from treadle.flowaudio.training.config import TrainConfig
from treadle.flowaudio.training.data import TrainingData
from treadle.trainloop import Callback, Run, RunFolder

log = logging.getLogger(__name__)


def began_in_first_release(folder: RunFolder[TrainConfig]) -> bool:
    """Return whether version 0.1.0 began this run. It found fewer captions, and the run must go on with just those."""
    if not folder.checkpointer.steps():
        return False
    state = read_checkpoint(folder.path / "checkpoints", entries=["results"]).state["results"]
    return bool(state.get("began_in_first_release", True))


class FlowResults(Callback, stored_as="results"):
    """A callback that writes the config at the start, and at the end the averaged model, any adapter and a summary."""

    draws_random = False

    def __init__(
        self, config: TrainConfig, folder: RunFolder[TrainConfig], data: TrainingData, *, began_in_first_release: bool
    ) -> None:
        self._config, self._folder, self._skipped = config, folder, data.skipped
        self._record = {
            "data_key": data.key,
            "held_out_key": data.held_out.fingerprint,
            "began_in_first_release": began_in_first_release,
        }
        self._held_out_has_changed = False
        self._losses: dict[str, float] = {}

    def on_fit_start(self, run: Run) -> None:
        if run.is_main:
            self._folder.write_config(self._config)
            if self._held_out_has_changed:
                log.warning("The held-out clips have changed, so losses from step %d on are not comparable.", run.step)

    def on_validation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._losses.setdefault("before", metrics["val/loss"])
        self._losses.update(after=metrics["val/loss"], after_ema=metrics["val_ema/loss"])

    def on_fit_end(self, run: Run) -> None:
        weights = run.full_weights("ema")
        if not run.is_main:
            return
        base, adapter = split_adapter(weights)
        if adapter:
            save_adapter(adapter, base, self._folder.path / "adapter.safetensors")
        model = FlowAudio(self._config.model, network=plain_network(run, weights))
        model.save_pretrained(self._folder.path / "model", with_parts=False)
        self._folder.write_json("summary.json", self.summary(run.step))

    def summary(self, step: int) -> dict[str, Any]:
        """Return the validation loss before training and at the last validation, and what was skipped."""
        losses = {when: loss if math.isfinite(loss) else None for when, loss in self._losses.items()}
        after = {"loss": losses["after_ema"], "raw_loss": losses["after"]}
        skipped = [dataclasses.asdict(skip) for skip in self._skipped]
        return {**self._folder.summary(step, {"loss": losses["before"]}, after), "skipped": skipped}

    def state_dict(self) -> dict[str, Any]:
        return {"losses": dict(self._losses), **self._record}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["data_key"] != self._record["data_key"] and not self._config.new_data:
            raise ValueError(
                f"The run in {self._folder.path} was trained on other clips, captions or weights of its sets. "
                "Add new_data=true to go on with these, or choose a new run_dir."
            )
        self._losses = dict(state["losses"])
        self._held_out_has_changed = state.get("held_out_key") not in (None, self._record["held_out_key"])
